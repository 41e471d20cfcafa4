#include "emulator/runtime/driver.hpp"

#include <dlfcn.h>

#include <algorithm>

namespace medusa::emulator::runtime {
namespace {

constexpr int first_per_thread_version = 7000;

cudaError_t initialize() {
  int version = 0;
  DRIVER(cuDriverGetVersion, 2020)(&version);
  if (version / 1000 < runtime_version / 1000) return cudaErrorInsufficientDriver;
  return static_cast<cudaError_t>(DRIVER(cuInit, 2000).status_of(0));
}

}  // namespace

PFN_cuGetProcAddress_v12000 driver_lookup() {
  static void* const lookup = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    return library != nullptr ? dlsym(library, "cuGetProcAddress_v2") : nullptr;
  }();
  require(lookup != nullptr, cudaErrorInsufficientDriver);
  return reinterpret_cast<PFN_cuGetProcAddress_v12000>(lookup);
}

void start_driver() {
  static const cudaError_t status = initialize();
  require(status == cudaSuccess, status);
}

void* entry_point::address() {
  const bool per_thread = in_per_thread_call();
  std::atomic<void*>& kept = found[per_thread ? 1 : 0];
  void* result = kept.load();
  if (result != nullptr) return result;
  const CUresult status =
      per_thread ? driver_lookup()(name, &result, std::max(version, first_per_thread_version),
                                   CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, nullptr)
                 : driver_lookup()(name, &result, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  require(status == CUDA_SUCCESS && result != nullptr, cudaErrorCallRequiresNewerDriver);
  return kept = result;
}

namespace api {

void runtime_get_version(int* version) { given(version) = runtime_version; }

void driver_get_version(int* version) {
  given(version) = 0;
  try {
    DRIVER(cuDriverGetVersion, 2020)(version);
  } catch (const failure& error) {
    if (error.status() != cudaErrorInsufficientDriver) throw;  // with no driver, the version is 0
  }
}

void get_driver_entry_point_by_version(const char* name, void** address, unsigned version,
                                       unsigned long long flags, cudaDriverEntryPointQueryResult* outcome) {
  if (flags == cudaEnableDefault && in_per_thread_call()) flags = cudaEnablePerThreadDefaultStream;
  const CUresult status = driver_lookup()(name, address, static_cast<int>(version), flags,
                                          same_as<CUdriverProcAddressQueryResult*>(outcome));
  require(status == CUDA_SUCCESS, static_cast<cudaError_t>(status));
}

void get_driver_entry_point(const char* name, void** address, unsigned long long flags,
                            cudaDriverEntryPointQueryResult* outcome) {
  int driver_version = 0;
  driver_get_version(&driver_version);
  get_driver_entry_point_by_version(name, address, std::min(runtime_version, driver_version), flags, outcome);
}

}  // namespace api
}  // namespace medusa::emulator::runtime
