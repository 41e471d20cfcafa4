// Makes the exported functions, and the table for cuGetProcAddress, from entry_points.def.
//
// Each function takes its parameters from NVIDIA's typedef for its name and version. So does the
// declaration of its implementation, which therefore links only if it has the same ones.

// NOLINTBEGIN(bugprone-reserved-identifier): these make NVIDIA's headers declare the older versions.
#define __CUDA_API_VERSION_INTERNAL
#define __CUDA_API_VERSION_INTERNAL_ODR
// NOLINTEND(bugprone-reserved-identifier)
#include <cudaTypedefs.h>

#include <tuple>

#include "emulator/driver/calls.hpp"
#include "emulator/driver/errors.hpp"

namespace medusa::emulator {

template <class Pointer>
struct signature;

template <class... Parameters>
struct signature<CUresult (*)(Parameters...)> {
  using implementation = void(Parameters...);
  template <std::size_t Index>
  using parameter = std::tuple_element_t<Index, std::tuple<Parameters...>>;
};

template <class Body>
static CUresult call(const char* name, call_kind kind, std::atomic<std::uint64_t>& calls, const Body& body) {
  return dispatch(
      name, kind, calls, [](const void* closure) { (*static_cast<const Body*>(closure))(); }, &body);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names.
#define EACH_0(item, type)
#define EACH_1(item, type) item(type, 0)
#define EACH_2(item, type) EACH_1(item, type), item(type, 1)
#define EACH_3(item, type) EACH_2(item, type), item(type, 2)
#define EACH_4(item, type) EACH_3(item, type), item(type, 3)
#define EACH_5(item, type) EACH_4(item, type), item(type, 4)
#define EACH_6(item, type) EACH_5(item, type), item(type, 5)
#define EACH_7(item, type) EACH_6(item, type), item(type, 6)
#define EACH_8(item, type) EACH_7(item, type), item(type, 7)
#define EACH_9(item, type) EACH_8(item, type), item(type, 8)
#define EACH_10(item, type) EACH_9(item, type), item(type, 9)
#define EACH_11(item, type) EACH_10(item, type), item(type, 10)
#define EACH_12(item, type) EACH_11(item, type), item(type, 11)
#define PARAMETER(type, index) signature<type>::parameter<index> argument_##index
#define ARGUMENT(type, index) argument_##index

// cuda.h defines many of the names as macros, so each is pasted or quoted before it can expand.
#define EARLY(name, suffix, version, count, body) \
  ENTRY(#name, #suffix, name##suffix##_entry, PFN_##name##_v##version, version, early, count, body)
#define CALL(name, suffix, version, count, body) \
  ENTRY(#name, #suffix, name##suffix##_entry, PFN_##name##_v##version, version, ordinary, count, body)
#define STREAM(name, suffix, version, count, body, variant, since)                                     \
  ENTRY(#name, #suffix, name##suffix##_entry, PFN_##name##_v##version, version, ordinary, count, body) \
  ENTRY(#name, #suffix #variant, name##suffix##variant##_entry, PFN_##name##_v##since##variant, since, \
        per_thread, count, body)

#define ENTRY(name, suffix, function, type, version, kind, count, body)                                     \
  namespace api {                                                                                           \
  __attribute__((visibility("hidden"))) signature<type>::implementation body;                               \
  }                                                                                                         \
  static std::atomic<std::uint64_t> function##_calls;                                                       \
  __attribute__((visibility("default"))) CUresult function(EACH_##count(PARAMETER, type)) asm(name suffix); \
  CUresult function(EACH_##count(PARAMETER, type)) {                                                        \
    return call(name, call_kind::kind, function##_calls, [&] {                                              \
      if constexpr (std::string_view(#body) == "refused") {                                                 \
        not_emulated(name);                                                                                 \
      } else {                                                                                              \
        api::body(EACH_##count(ARGUMENT, type));                                                            \
      }                                                                                                     \
    });                                                                                                     \
  }
#include "emulator/driver/entry_points.def"
#undef ENTRY

std::span<const entry_point> entry_points() {
#define ENTRY(name, suffix, function, type, version, kind, count, body) \
  {name, version, call_kind::kind, reinterpret_cast<void*>(&function), &function##_calls},
  static const entry_point table[] = {
#include "emulator/driver/entry_points.def"
  };
  return table;
}
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace medusa::emulator
