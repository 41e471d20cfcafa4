#include "samples/llm/driver.hpp"

#include <array>

#include "samples/llm/log.hpp"

namespace medusa::llm {

void check(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  cuGetErrorName(status, &name);
  fail("{} failed with {} ({})", call, name != nullptr ? name : "an unknown error", static_cast<int>(status));
}

gpu::gpu(int rank) {
  int count = 0;
  LLM_CUDA(cuInit, 0);
  LLM_CUDA(cuDeviceGetCount, &count);
  if (count == 0) fail("there is no GPU");
  LLM_CUDA(cuDeviceGet, &device_, rank % count);
  LLM_CUDA(cuDevicePrimaryCtxRetain, &context_, device_);
  make_current();
}

std::string gpu::name() const {
  std::array<char, 256> name{};
  LLM_CUDA(cuDeviceGetName, name.data(), static_cast<int>(name.size()), device_);
  return name.data();
}

CUuuid gpu::uuid() const {
  CUuuid uuid{};
  LLM_CUDA(cuDeviceGetUuid, &uuid, device_);
  return uuid;
}

device_buffer::device_buffer(std::size_t bytes) : bytes_(bytes) {
  about(fmt::format("allocating {} bytes", bytes), [&] { LLM_CUDA(cuMemAlloc, &address_, bytes); });
}

device_buffer::~device_buffer() {
  if (address_ != 0) cuMemFree(address_);
}

device_buffer& device_buffer::operator=(device_buffer&& other) noexcept {
  std::swap(address_, other.address_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

owned_stream create_stream() {
  CUstream stream = nullptr;
  LLM_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return owned_stream(stream);
}

owned_module load_module(const void* image) {
  CUmodule module = nullptr;
  LLM_CUDA(cuModuleLoadData, &module, image);
  return owned_module(module);
}

CUfunction find_kernel(const owned_module& module, const std::string& name) {
  CUfunction kernel = nullptr;
  about(name, [&] { LLM_CUDA(cuModuleGetFunction, &kernel, module.get(), name.c_str()); });
  return kernel;
}

pinned_buffer allocate_pinned(std::size_t bytes) {
  void* memory = nullptr;
  LLM_CUDA(cuMemAllocHost, &memory, bytes);
  return pinned_buffer(memory);
}

void upload(CUdeviceptr destination, const void* source, std::size_t bytes, CUstream stream) {
  LLM_CUDA(cuMemcpyHtoDAsync, destination, source, bytes, stream);
  LLM_CUDA(cuStreamSynchronize, stream);
}

}  // namespace medusa::llm
