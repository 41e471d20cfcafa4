#include "emulator/runtime/registry.hpp"

#include <cstdlib>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "emulator/runtime/device.hpp"
#include "emulator/runtime/driver.hpp"

namespace medusa::emulator::runtime {
namespace {

struct managed_variable {
  void** host_pointer;
  const char* name;
};

struct binary {
  void* wrapper = nullptr;
  std::vector<const void*> symbols;
  std::vector<managed_variable> managed;
  std::mutex loading;
  CUlibrary library = nullptr;
};

struct symbol {
  binary* home = nullptr;
  const char* name = nullptr;
  bool is_kernel = false;
  CUkernel kernel = nullptr;
};

// Registration runs under the dynamic loader's lock, so this one is never held across a driver call.
struct registry {
  std::mutex mutex;
  std::unordered_map<const void*, symbol> symbols;
  std::unordered_map<CUkernel, const void*> entries;
};

// Never destroyed, because images unregister while the process exits.
registry& registered() {
  static auto* const instance = new registry;
  return *instance;
}

std::atomic<bool> exiting = false;

binary& binary_of(void** handle) { return *reinterpret_cast<binary*>(handle); }

// A template's host address can be registered by several images, any of which will do.
void add_symbol(binary& home, const void* address, const char* name, bool is_kernel) {
  const std::lock_guard lock(registered().mutex);
  if (registered().symbols.try_emplace(address, symbol{&home, name, is_kernel}).second)
    home.symbols.push_back(address);
}

symbol find_symbol(const void* address) {
  const std::lock_guard lock(registered().mutex);
  const auto found = registered().symbols.find(address);
  return found == registered().symbols.end() ? symbol{} : found->second;
}

CUlibrary library_of(binary& image) {
  const std::lock_guard lock(image.loading);
  if (image.library != nullptr) return image.library;
  CUlibraryOption option = CU_LIBRARY_BINARY_IS_PRESERVED;
  void* value = reinterpret_cast<void*>(1);
  DRIVER(cuLibraryLoadData, 12000)(&image.library, image.wrapper, nullptr, nullptr, 0, &option, &value, 1);
  // This runs before the image's own exit handler, which can then tell exit from dlclose.
  std::atexit([] { exiting = true; });
  return image.library;
}

void bind_managed_variables(binary& image) {
  for (const managed_variable& variable : image.managed) {
    DRIVER(cuLibraryGetManaged, 12000)(variable.host_pointer, nullptr, library_of(image), variable.name);
    add_symbol(image, *variable.host_pointer, variable.name, false);
  }
}

}  // namespace

CUkernel kernel_of(const void* entry) {
  symbol found = find_symbol(entry);
  if (found.kernel != nullptr) return found.kernel;
  if (found.home == nullptr) {
    const char* name = nullptr;
    require(DRIVER(cuKernelGetName, 12030).status_of(&name, entry) == CUDA_SUCCESS,
            cudaErrorInvalidDeviceFunction);
    return same_as<CUkernel>(entry);
  }
  require(found.is_kernel, cudaErrorInvalidDeviceFunction);
  DRIVER(cuLibraryGetKernel, 12000)(&found.kernel, library_of(*found.home), found.name);
  const std::lock_guard lock(registered().mutex);
  registered().entries[found.kernel] = entry;
  return registered().symbols[entry].kernel = found.kernel;
}

const void* entry_of(CUkernel kernel) {
  const std::lock_guard lock(registered().mutex);
  const auto found = registered().entries.find(kernel);
  return found == registered().entries.end() ? nullptr : found->second;
}

device_variable variable_of(const void* symbol_address) {
  const symbol found = find_symbol(symbol_address);
  require(found.home != nullptr && !found.is_kernel, cudaErrorInvalidSymbol);
  device_variable result;
  DRIVER(cuLibraryGetGlobal, 12000)(&result.address, &result.size, library_of(*found.home), found.name);
  return result;
}

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc's generated code calls these names.
MEDUSA_EXPORTED void** __cudaRegisterFatBinary(void* wrapper) {
  return reinterpret_cast<void**>(new binary{wrapper});
}

MEDUSA_EXPORTED void __cudaRegisterFatBinaryEnd(void** /*handle*/) {}

MEDUSA_EXPORTED void __cudaRegisterFunction(void** handle, const char* entry, char* /*device_function*/,
                                            const char* name, int /*thread_limit*/, uint3* /*thread*/,
                                            uint3* /*block*/, dim3* /*block_size*/, dim3* /*grid_size*/,
                                            int* /*warp_size*/) {
  add_symbol(binary_of(handle), entry, name, true);
}

MEDUSA_EXPORTED void __cudaRegisterVar(void** handle, char* shadow, char* /*device_address*/,
                                       const char* name, int /*external*/, size_t /*size*/, int /*constant*/,
                                       int /*global*/) {
  add_symbol(binary_of(handle), shadow, name, false);
}

MEDUSA_EXPORTED void __cudaRegisterManagedVar(void** handle, void** host_pointer, char* /*device_address*/,
                                              const char* name, int /*external*/, size_t /*size*/,
                                              int /*constant*/, int /*global*/) {
  binary_of(handle).managed.push_back({host_pointer, name});
}

// Comes before the host first touches one of the image's managed variables.
MEDUSA_EXPORTED char __cudaInitModule(void** handle) {
  return call(needs::context, false, [&] { bind_managed_variables(binary_of(handle)); }) == cudaSuccess ? 1
                                                                                                        : 0;
}

MEDUSA_EXPORTED void __cudaUnregisterFatBinary(void** handle) {
  if (exiting) return;  // other threads may still be launching
  const binary* const doomed = &binary_of(handle);
  {
    const std::lock_guard lock(registered().mutex);
    for (const void* address : doomed->symbols) {
      registered().entries.erase(registered().symbols[address].kernel);
      registered().symbols.erase(address);
    }
  }
  if (doomed->library != nullptr)
    call(needs::nothing, false, [&] { DRIVER(cuLibraryUnload, 12000)(doomed->library); });
  delete doomed;
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace medusa::emulator::runtime
