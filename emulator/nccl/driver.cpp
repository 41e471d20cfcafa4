#include "emulator/nccl/driver.hpp"

#include <dlfcn.h>

#include "emulator/nccl/errors.hpp"

namespace medusa::emulator::nccl {
namespace {

PFN_cuGetProcAddress_v12000 find_lookup() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* lookup = library != nullptr ? dlsym(library, "cuGetProcAddress_v2") : nullptr;
  require(lookup != nullptr, cause::cuda, "cannot load libcuda.so.1 for CUDA 12 or later");
  return reinterpret_cast<PFN_cuGetProcAddress_v12000>(lookup);
}

}  // namespace

void* find_entry_point(const char* name, int version) {
  static const PFN_cuGetProcAddress_v12000 lookup = find_lookup();
  void* address = nullptr;
  if (lookup(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr) != CUDA_SUCCESS ||
      address == nullptr)
    throw failure(cause::cuda, std::string("the driver has no ") + name);
  return address;
}

void fail_in_driver(const char* name, CUresult status) {
  const char* text = nullptr;
  reinterpret_cast<PFN_cuGetErrorName_v6000>(find_entry_point("cuGetErrorName", 6000))(status, &text);
  throw failure(cause::cuda,
                std::string(name) + " returned " + (text != nullptr ? text : std::to_string(status)));
}

const driver_table& driver() {
  static const driver_table table;
  return table;
}

driver_scope::driver_scope(CUcontext context) {
  cuda_.push_context(context);
  try {
    cuda_.exchange_capture_mode(&mode_);
  } catch (...) {
    cuda_.pop_context.unchecked(nullptr);
    throw;
  }
}

driver_scope::~driver_scope() {
  cuda_.exchange_capture_mode.unchecked(&mode_);
  cuda_.pop_context.unchecked(nullptr);
}

}  // namespace medusa::emulator::nccl
