#include "runtime/driver/entry_points.hpp"

#include <dlfcn.h>

#include <array>

namespace medusa {
namespace {

// Holding a handle also keeps the shared object loaded, so that addresses in it stay valid.
void* handle_of(api_provider owner) {
  static constinit std::array<std::atomic<void*>, 2> handles{};
  std::atomic<void*>& kept = handles[static_cast<std::size_t>(owner)];
  void* handle = kept.load(std::memory_order_acquire);
  if (handle == nullptr) {
    handle = dlopen(owner == api_provider::driver ? "libcuda.so.1" : "libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD);
    kept.store(handle, std::memory_order_release);
  }
  return handle;
}

#define MEDUSA_SYMBOL(name) #name
constinit std::array<lazy_symbol, static_cast<std::size_t>(called_function::count)> functions{{
#define MEDUSA_CALLS(owner, name) {api_provider::owner, MEDUSA_SYMBOL(name)},
#include "runtime/driver/functions.def"
#undef MEDUSA_CALLS
}};

}  // namespace

bool is_loaded(api_provider owner) noexcept {
  if (handle_of(owner) != nullptr) return true;
  dlerror();
  return false;
}

void resolve_functions(api_provider owner) noexcept {
  static constinit std::array<std::atomic<bool>, 2> resolved{};
  std::atomic<bool>& is_done = resolved[static_cast<std::size_t>(owner)];
  if (is_done || !is_loaded(owner)) return;
  for (lazy_symbol& function : functions) {
    if (function.owner() == owner) static_cast<void>(function.address());
  }
  is_done = true;
}

void* function_address(called_function function) noexcept {
  return functions[static_cast<std::size_t>(function)].address();
}

// Sanitizers call dlsym while they start, before instrumented code can run.
__attribute__((no_sanitize("address", "thread", "undefined"))) dlsym_function real_dlsym() noexcept {
  static void* kept = nullptr;
  void* found = __atomic_load_n(&kept, __ATOMIC_RELAXED);
  if (found == nullptr) {
    found = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    __atomic_store_n(&kept, found, __ATOMIC_RELAXED);
  }
  return reinterpret_cast<dlsym_function>(found);
}

void* find_symbol_for(const void* caller, const char* symbol) noexcept {
  void* found = real_dlsym()(RTLD_NEXT, symbol);
  Dl_info object{};
  if (found == nullptr && dladdr(caller, &object) != 0) {
    if (void* const handle = dlopen(object.dli_fname, RTLD_LAZY | RTLD_NOLOAD)) {
      found = real_dlsym()(handle, symbol);
      dlclose(handle);
    }
  }
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&find_symbol_for), &own);
  if (found != nullptr && dladdr(found, &object) != 0 && object.dli_fbase == own.dli_fbase) found = nullptr;
  if (found == nullptr) dlerror();
  return found;
}

void* find_symbol(api_provider owner, const char* symbol) noexcept {
  void* const handle = handle_of(owner);
  void* const found = handle == nullptr ? nullptr : real_dlsym()(handle, symbol);
  if (found == nullptr) dlerror();  // the failure is not the program's
  return found;
}

}  // namespace medusa
