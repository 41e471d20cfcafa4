// Finds the real functions of the driver and of NCCL, bypassing Medusa's own hooks.
#pragma once

#include <cuda.h>

#include <atomic>

namespace medusa {

// The shared object that defines a function.
enum class api_provider { driver, nccl };

using dlsym_function = void* (*)(void* handle, const char* name);

// The C library's dlsym, which libmedusa.so hides with its own.
[[nodiscard]] dlsym_function real_dlsym() noexcept;

[[nodiscard]] bool is_loaded(api_provider owner) noexcept;

// Returns null if the provider lacks the symbol, or if the program has not loaded it. Medusa never loads a
// provider itself.
[[nodiscard]] void* find_symbol(api_provider owner, const char* symbol) noexcept;

// Returns the function that the code at `caller` would have reached if Medusa did not export that name. It
// serves functions in a shared object of another name, such as one that links NCCL statically.
[[nodiscard]] void* find_symbol_for(const void* caller, const char* symbol) noexcept;

// A symbol that is looked up once, at the first use after its provider has been loaded.
class lazy_symbol {
 public:
  constexpr lazy_symbol(api_provider owner, const char* name) : owner_(owner), name_(name) {}

  [[nodiscard]] api_provider owner() const { return owner_; }
  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] void* address() noexcept {
    void* found = address_.load(std::memory_order_acquire);
    if (found != nullptr || is_absent_ || !is_loaded(owner_)) return found;
    address_.store(found = find_symbol(owner_, name_), std::memory_order_release);
    is_absent_ = found == nullptr;
    return found;
  }

 private:
  api_provider owner_;
  const char* name_;
  std::atomic<void*> address_ = nullptr;
  std::atomic<bool> is_absent_ = false;
};

enum class called_function {
#define MEDUSA_CALLS(owner, name) name,
#include "runtime/driver/functions.def"
#undef MEDUSA_CALLS
  count
};

// Looks up every function that Medusa calls in this provider, once it is loaded. Call it before taking any of
// Medusa's locks: a lookup takes the dynamic loader's lock, which the constructor of a shared object holds
// while it calls the driver, and so a hook.
void resolve_functions(api_provider owner) noexcept;
[[nodiscard]] void* function_address(called_function function) noexcept;

// Null if the provider lacks the function. The macros of cuda.h turn a name such as cuMemAlloc into its
// current version.
#define MEDUSA_FUNCTION(name) \
  reinterpret_cast<decltype(&(name))>(::medusa::function_address(::medusa::called_function::name))

}  // namespace medusa
