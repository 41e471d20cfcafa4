// The real entry points of the driver and of NCCL, past Medusa's own hooks.
#pragma once

#include <atomic>

namespace medusa {

enum class library { driver, nccl };

using dlsym_function = void* (*)(void* handle, const char* name);

// The C library's dlsym, which libmedusa.so hides with its own.
[[nodiscard]] dlsym_function real_dlsym() noexcept;

// Null if the library lacks the symbol, or the program has not loaded it: Medusa never loads one itself.
[[nodiscard]] void* find_symbol(library owner, const char* symbol) noexcept;

// For a function that lives in a library of another name, such as one that links NCCL statically:
// what the code at `caller` would have reached without Medusa's own export of that name.
[[nodiscard]] void* find_symbol_for(const void* caller, const char* symbol) noexcept;

class lazy_symbol {
 public:
  constexpr lazy_symbol(library owner, const char* name) : owner_(owner), name_(name) {}

  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] void* address() noexcept {
    void* found = address_.load(std::memory_order_acquire);
    if (found == nullptr) address_.store(found = find_symbol(owner_, name_), std::memory_order_release);
    return found;
  }

 private:
  library owner_;
  const char* name_;
  std::atomic<void*> address_ = nullptr;
};

// `symbol` is expanded first, so cuMemAlloc becomes the cuMemAlloc_v2 that its declaration describes.
#define MEDUSA_FUNCTION(owner, symbol) MEDUSA_FUNCTION_EXPANDED(owner, symbol)
#define MEDUSA_FUNCTION_EXPANDED(owner, symbol)                                      \
  ([] {                                                                              \
    static constinit ::medusa::lazy_symbol found(::medusa::library::owner, #symbol); \
    return reinterpret_cast<decltype(&(symbol))>(found.address());                   \
  }())

}  // namespace medusa
