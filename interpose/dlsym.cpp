// dlsym, through which runtimes, ctypes and NCCL reach the driver.
//
// RTLD_NEXT and RTLD_DEFAULT depend on who calls, which the C library reads from the return address. So
// every lookup that is not Medusa's business ends in a jump, and leaves no frame of ours.

#include <dlfcn.h>

#include <cerrno>

#include "interpose/hook_table.hpp"
#include "runtime/driver/objects.hpp"

namespace {

struct route {
  void* address;
  long is_answer;  // or else `address` is the function to jump to
};

route pass_on() { return {reinterpret_cast<void*>(medusa::real_dlsym()), 0}; }

bool is_in_program(const void* caller) {
  try {
    const std::optional<medusa::loaded_object> object = medusa::object_at(caller);
    return object && object->path == medusa::program_path();
  } catch (const std::bad_alloc&) {
    return false;
  }
}

// The real dlsym is always the last call into the loader, so that dlerror says what it would have.
route route_hooked(void* handle, const char* name, const void* caller) {
  medusa::hook* const hook = medusa::hook_named(name);
  if (hook == nullptr) return pass_on();
  const bool is_global = handle == RTLD_DEFAULT || handle == RTLD_NEXT;
  // Looking for the driver is a dlopen, which is slow, and unsafe while another thread forks.
  if (!is_global && medusa::real_dlsym()(handle, name) == nullptr) return {nullptr, 1};
  void* const real = hook->real.address();
  void* const exported = reinterpret_cast<void*>(hook->exported);

  // A search of the global scope meets Medusa's export first. If nothing is behind it, it does not count.
  if (is_global) {
    if (real != nullptr || (handle == RTLD_NEXT && !is_in_program(caller))) return pass_on();
    void* const elsewhere = medusa::find_symbol_for(caller, name);
    return {elsewhere != nullptr ? elsewhere : medusa::real_dlsym()(RTLD_NEXT, name), 1};
  }
  void* const found = medusa::real_dlsym()(handle, name);
  if (found == exported && real == nullptr) return {medusa::real_dlsym()(RTLD_NEXT, name), 1};
  return {found != nullptr && found == real && hook->is_active() ? exported : found, 1};
}

}  // namespace

// Sanitizers and allocators call dlsym while they start, so other names must get by with no help.
extern "C" __attribute__((used, visibility("hidden"), no_sanitize("address", "thread", "undefined"))) route
medusa_route_dlsym(void* handle, const char* name, const void* caller) {
  const bool may_be_hooked =
      name != nullptr && ((name[0] == 'c' && name[1] == 'u') || (name[0] == 'n' && name[1] == 'c'));
  if (!may_be_hooked) return {reinterpret_cast<void*>(medusa::real_dlsym()), 0};
  const int programs_errno = errno;
  const route chosen = route_hooked(handle, name, caller);
  errno = programs_errno;
  return chosen;
}

asm(R"(
  .pushsection .text
  .globl dlsym
  .type dlsym, @function
  .p2align 4
dlsym:
  .cfi_startproc
  endbr64
  mov (%rsp), %rdx
  sub $24, %rsp
  .cfi_adjust_cfa_offset 24
  mov %rdi, (%rsp)
  mov %rsi, 8(%rsp)
  call medusa_route_dlsym
  mov (%rsp), %rdi
  mov 8(%rsp), %rsi
  add $24, %rsp
  .cfi_adjust_cfa_offset -24
  test %rdx, %rdx
  jnz 1f
  jmp *%rax
1:
  ret
  .cfi_endproc
  .size dlsym, . - dlsym
  .popsection
)");
