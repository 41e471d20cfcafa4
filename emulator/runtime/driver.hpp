// The driver's entry points, found as NVIDIA's runtime finds them: dlopen, one dlsym, cuGetProcAddress.
#pragma once

#include <cudaTypedefs.h>

#include <atomic>
#include <type_traits>

#include "emulator/runtime/calls.hpp"

namespace medusa::emulator::runtime {

// Calls cuInit once. Its failure is that of every later call.
void start_driver();

[[nodiscard]] PFN_cuGetProcAddress_v12000 driver_lookup();

struct entry_point {
  // The variant for the default stream that the present call has.
  [[nodiscard]] void* address();

  const char* name;
  int version;
  std::atomic<void*> found[2] = {};
};

// The two APIs give most handles, enumerations and structs the same values and layout.
template <class To, class From>
To same_as(From value) {
  if constexpr (std::is_class_v<To>) {
    return __builtin_bit_cast(To, value);
  } else {
    if constexpr (requires(To to) { sizeof(*to) + sizeof(*value); })
      static_assert(sizeof(*To{}) == sizeof(*value));
    return (To)value;  // a pointer, an integer or an enumeration
  }
}

template <class Pointer>
struct driver_function;

template <class... Parameters>
struct driver_function<CUresult (*)(Parameters...)> {
  template <class... Arguments>
  [[nodiscard]] CUresult status_of(Arguments... arguments) const {
    return reinterpret_cast<CUresult (*)(Parameters...)>(entry.address())(same_as<Parameters>(arguments)...);
  }

  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    if (const CUresult status = status_of(arguments...); status != CUDA_SUCCESS)
      fail(static_cast<cudaError_t>(status));
  }

  entry_point& entry;
};

}  // namespace medusa::emulator::runtime

// DRIVER(cuMemFree, 3020)(address) calls that version of the function, and throws its failure.
// cuda.h defines many of the names as macros, so each is pasted or quoted before it can expand.
#define DRIVER(name, version) DRIVER_FUNCTION(#name, PFN_##name##_v##version, version)
#define DRIVER_FUNCTION(name, type, version)   \
  driver_function<type> {                      \
    []() -> entry_point& {                     \
      static entry_point entry{name, version}; \
      return entry;                            \
    }()                                        \
  }
