// Makes the exported functions from entry_points.def. This file alone is compiled once for each version.
//
// Each function takes its parameters from its declaration. So does the declaration of its
// implementation, which therefore links only if it has the same ones.

#include <tuple>

#include "emulator/runtime/driver.hpp"
#include "emulator/runtime/version_12.hpp"

namespace medusa::emulator::runtime {

const int runtime_version = MEDUSA_RUNTIME_MAJOR == 12 ? 12090 : 13000;

// NOLINTNEXTLINE(bugprone-reserved-identifier): nvcc's generated code calls this name.
decltype(::cudaLaunchKernel) __cudaLaunchKernel;

template <class Function>
struct signature;

template <class... Parameters>
struct signature<cudaError_t(Parameters...)> {
  using implementation = void(Parameters...);
  template <std::size_t Index>
  using parameter = std::tuple_element_t<Index, std::tuple<Parameters...>>;
};

// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-reserved-identifier): the arguments are types and names.
#define EACH_0(item, name)
#define EACH_1(item, name) item(name, 0)
#define EACH_2(item, name) EACH_1(item, name), item(name, 1)
#define EACH_3(item, name) EACH_2(item, name), item(name, 2)
#define EACH_4(item, name) EACH_3(item, name), item(name, 3)
#define EACH_5(item, name) EACH_4(item, name), item(name, 4)
#define EACH_6(item, name) EACH_5(item, name), item(name, 5)
#define EACH_7(item, name) EACH_6(item, name), item(name, 6)
#define EACH_8(item, name) EACH_7(item, name), item(name, 7)
#define EACH_9(item, name) EACH_8(item, name), item(name, 8)
#define PARAMETER(name, index) signature<decltype(DECLARED name)>::parameter<index> argument_##index
#define ARGUMENT(name, index) argument_##index
#define DECLARED

#define DEFINE(name, symbol, count, needed, per_thread, body)                                           \
  __attribute__((visibility("default"))) cudaError_t symbol##_entry(EACH_##count(PARAMETER, name)) asm( \
      #symbol);                                                                                         \
  cudaError_t symbol##_entry(EACH_##count(PARAMETER, name)) {                                           \
    return call(needs::needed, per_thread, [&] { body(EACH_##count(ARGUMENT, name)); });                \
  }
#define OWN(name, count, needed, body)                                                           \
  namespace api {                                                                                \
  __attribute__((visibility("hidden"))) signature<decltype(DECLARED name)>::implementation body; \
  }                                                                                              \
  DEFINE(name, name, count, needed, false, api::body)
#define OWN_STREAM(name, variant, count, body) \
  OWN(name, count, context, body) DEFINE(name, name##variant, count, context, true, api::body)
#define SAME(name, count, needed, target, version) \
  DEFINE(name, name, count, needed, false, DRIVER_FUNCTION(#target, PFN_##target##_v##version, version))
#define SAME_STREAM(name, variant, count, target, version)                                                \
  DEFINE(name, name, count, context, false, DRIVER_FUNCTION(#target, PFN_##target##_v##version, version)) \
  DEFINE(name, name##variant, count, context, true,                                                       \
         DRIVER_FUNCTION(#target, PFN_##target##_v##version, version))

#include "emulator/runtime/entry_points.def"
// NOLINTEND(bugprone-macro-parentheses, bugprone-reserved-identifier)

}  // namespace medusa::emulator::runtime
