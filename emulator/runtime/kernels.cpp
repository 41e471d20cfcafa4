// Launching kernels, and asking about them.

#include <vector>

#include "emulator/runtime/device.hpp"
#include "emulator/runtime/driver.hpp"
#include "emulator/runtime/registry.hpp"

namespace medusa::emulator::runtime {
namespace {

// What stands between <<< and >>>. An argument of one launch can itself launch a kernel.
thread_local std::vector<cudaLaunchConfig_t> configurations;

CUfunction function_of(const void* entry) {
  CUfunction function = nullptr;
  DRIVER(cuKernelGetFunction, 12000)(&function, kernel_of(entry));
  return function;
}

void check_shape(dim3 grid, dim3 block) {
  const auto fits = [](dim3 shape, unsigned x, unsigned y, unsigned z) {
    return shape.x - 1 < x && shape.y - 1 < y && shape.z - 1 < z;  // zero wraps around
  };
  require(fits(grid, INT32_MAX, 65535, 65535) && fits(block, 1024, 1024, 64) &&
              block.x * block.y * block.z <= 1024,
          cudaErrorInvalidConfiguration);
}

unsigned shared_size(size_t bytes) {
  require(bytes <= UINT32_MAX);
  return bytes;
}

}  // namespace

namespace api {

void launch_kernel(const void* entry, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                   cudaStream_t stream) {
  check_shape(grid, block);
  DRIVER(cuLaunchKernel, 4000)(kernel_of(entry), grid.x, grid.y, grid.z, block.x, block.y, block.z,
                               shared_size(shared_bytes), stream, arguments, nullptr);
}

void launch_cooperative_kernel(const void* entry, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  check_shape(grid, block);
  DRIVER(cuLaunchCooperativeKernel, 9000)(kernel_of(entry), grid.x, grid.y, grid.z, block.x, block.y, block.z,
                                          shared_size(shared_bytes), stream, arguments);
}

void launch_kernel_ex(const cudaLaunchConfig_t* config, const void* entry, void** arguments) {
  const dim3 grid = given(config).gridDim;
  const dim3 block = config->blockDim;
  check_shape(grid, block);
  const CUlaunchConfig converted{grid.x,
                                 grid.y,
                                 grid.z,
                                 block.x,
                                 block.y,
                                 block.z,
                                 shared_size(config->dynamicSmemBytes),
                                 config->stream,
                                 same_as<CUlaunchAttribute*>(config->attrs),
                                 config->numAttrs};
  DRIVER(cuLaunchKernelEx, 11060)(&converted, kernel_of(entry), arguments, nullptr);
}

void get_kernel(cudaKernel_t* kernel, const void* entry) { given(kernel) = kernel_of(entry); }
void get_func_by_symbol(cudaFunction_t* function, const void* entry) { given(function) = function_of(entry); }
void func_get_name(const char** name, const void* entry) {
  DRIVER(cuKernelGetName, 12030)(name, kernel_of(entry));
}

void func_get_param_info(const void* entry, size_t index, size_t* offset, size_t* size) {
  DRIVER(cuKernelGetParamInfo, 12040)(kernel_of(entry), index, offset, size);
}

void func_get_attributes(cudaFuncAttributes* attributes, const void* entry) {
  cudaFuncAttributes& into = given(attributes) = {};
  const auto read = [function = function_of(entry)](CUfunction_attribute attribute) {
    int value = 0;
    DRIVER(cuFuncGetAttribute, 2020)(&value, attribute, function);
    return value;
  };
  into.sharedSizeBytes = read(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  into.constSizeBytes = read(CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES);
  into.localSizeBytes = read(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES);
  into.maxThreadsPerBlock = read(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  into.numRegs = read(CU_FUNC_ATTRIBUTE_NUM_REGS);
  into.ptxVersion = read(CU_FUNC_ATTRIBUTE_PTX_VERSION);
  into.binaryVersion = read(CU_FUNC_ATTRIBUTE_BINARY_VERSION);
  into.cacheModeCA = read(CU_FUNC_ATTRIBUTE_CACHE_MODE_CA);
  into.maxDynamicSharedSizeBytes = read(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  into.preferredShmemCarveout = read(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT);
  into.clusterDimMustBeSet = read(CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET);
  into.requiredClusterWidth = read(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH);
  into.requiredClusterHeight = read(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT);
  into.requiredClusterDepth = read(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH);
  into.clusterSchedulingPolicyPreference = read(CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE);
  into.nonPortableClusterSizeAllowed = read(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED);
}

// Launches name the kernel, and cudaGetFuncBySymbol hands out the function, so both get the value.
void func_set_attribute(const void* entry, cudaFuncAttribute attribute, int value) {
  DRIVER(cuKernelSetAttribute, 12000)(attribute, value, kernel_of(entry), current_device());
  DRIVER(cuFuncSetAttribute, 9000)(function_of(entry), attribute, value);
}

void kernel_set_attribute_for_device(cudaKernel_t kernel, cudaFuncAttribute attribute, int value,
                                     int device) {
  DRIVER(cuKernelSetAttribute, 12000)(attribute, value, kernel, device);
}

void func_set_cache_config(const void* entry, cudaFuncCache config) {
  DRIVER(cuKernelSetCacheConfig, 12000)(kernel_of(entry), config, current_device());
}

void max_active_blocks_with_flags(int* blocks, const void* entry, int threads, size_t shared_bytes,
                                  unsigned flags) {
  DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 7000)(blocks, kernel_of(entry), threads,
                                                                     shared_bytes, flags);
}

void max_active_blocks(int* blocks, const void* entry, int threads, size_t shared_bytes) {
  max_active_blocks_with_flags(blocks, entry, threads, shared_bytes, cudaOccupancyDefault);
}

}  // namespace api

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc's generated code calls these names.
MEDUSA_EXPORTED unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                                     cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

MEDUSA_EXPORTED cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                                       cudaStream_t* stream) {
  return call(needs::nothing, false, [&] {
    require(!configurations.empty(), cudaErrorMissingConfiguration);
    *grid = configurations.back().gridDim;
    *block = configurations.back().blockDim;
    *shared_bytes = configurations.back().dynamicSmemBytes;
    *stream = configurations.back().stream;
    configurations.pop_back();
  });
}

// The result goes only to __cudaLaunchKernel, and is asked for once. As the entry itself, it lets
// every launch report why an image does not load.
MEDUSA_EXPORTED cudaError_t __cudaGetKernel(const void** handle, const void* entry) {
  *handle = entry;
  return cudaSuccess;
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace medusa::emulator::runtime
