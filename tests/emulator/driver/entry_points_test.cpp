// The emulator's entry points against those of NVIDIA's library, which answers lookups without a GPU.

#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <set>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

const std::set<std::string> emulated_names{
#define CALL(name, ...) #name,
#define EARLY(name, ...) #name,
#define STREAM(name, ...) #name,
#include "emulator/driver/entry_points.def"
};

std::string symbol_of(PFN_cuGetProcAddress_v12000 lookup, const std::string& name, int version,
                      cuuint64_t flags) {
  void* address = nullptr;
  CUdriverProcAddressQueryResult found{};
  OK(lookup(name.c_str(), &address, version, flags, &found));
  Dl_info symbol{};
  if (address == nullptr || dladdr(address, &symbol) == 0 || symbol.dli_sname == nullptr)
    return "no symbol, with result " + std::to_string(found);
  return symbol.dli_sname;
}

TEST(EntryPoints, EveryLookupGivesTheSymbolThatNvidiasLibraryGives) {
  constexpr std::string_view directory = MEDUSA_NVIDIA_DRIVER_DIRECTORY "/";
  if (directory == "/") GTEST_SKIP() << "MEDUSA_NVIDIA_DRIVER_DIRECTORY was not set in CMake";
  IN_OWN_PROCESS();
  void* library = dlopen((std::string(directory) + "libcuda.so.1").c_str(), RTLD_NOW);
  ASSERT_NE(library, nullptr) << dlerror();
  const auto nvidia = reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(library, "cuGetProcAddress_v2"));
  ASSERT_NE(nvidia, &cuGetProcAddress);
  for (const std::string& name : emulated_names) {
    for (const int major : {10, 11, 12, 13}) {
      for (int version = major * 1000; version < major * 1000 + 100 && version <= 13000; version += 10) {
        for (const cuuint64_t flags :
             {CU_GET_PROC_ADDRESS_LEGACY_STREAM, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM}) {
          ASSERT_EQ(symbol_of(cuGetProcAddress, name, version, flags),
                    symbol_of(nvidia, name, version, flags))
              << name << " at " << version;
        }
      }
    }
  }
}

}  // namespace
}  // namespace medusa::testing
