// Owners of the CUDA Driver API's objects.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

// Calls the driver, and throws an error that names the call if it fails.
#define LLM_CUDA(function, ...) ::medusa::llm::check(function(__VA_ARGS__), #function)

namespace medusa::llm {

void check(CUresult status, const char* call);

template <auto Destroy>
struct destroyed_by {
  void operator()(auto* handle) const { Destroy(handle); }
};

using owned_stream = std::unique_ptr<CUstream_st, destroyed_by<cuStreamDestroy>>;
using owned_module = std::unique_ptr<CUmod_st, destroyed_by<cuModuleUnload>>;
using owned_graph = std::unique_ptr<CUgraph_st, destroyed_by<cuGraphDestroy>>;
using owned_exec = std::unique_ptr<CUgraphExec_st, destroyed_by<cuGraphExecDestroy>>;
using pinned_buffer = std::unique_ptr<void, destroyed_by<cuMemFreeHost>>;

// The primary context of a rank's GPU. Ranks take the GPUs in turn.
class gpu {
 public:
  explicit gpu(int rank);
  ~gpu() { cuDevicePrimaryCtxRelease(device_); }
  gpu(const gpu&) = delete;
  gpu& operator=(const gpu&) = delete;

  void make_current() const { LLM_CUDA(cuCtxSetCurrent, context_); }
  [[nodiscard]] std::string name() const;
  [[nodiscard]] CUuuid uuid() const;

 private:
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
};

class device_buffer {
 public:
  device_buffer() = default;
  explicit device_buffer(std::size_t bytes);
  device_buffer(CUdeviceptr adopted, std::size_t bytes) : address_(adopted), bytes_(bytes) {}
  ~device_buffer();
  device_buffer(device_buffer&& other) noexcept { *this = std::move(other); }
  device_buffer& operator=(device_buffer&& other) noexcept;

  [[nodiscard]] CUdeviceptr address() const { return address_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  template <typename T>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(address_);
  }

 private:
  CUdeviceptr address_ = 0;
  std::size_t bytes_ = 0;
};

// How a part of the engine describes a buffer that steps use.
struct buffer_description {
  std::string name;
  CUdeviceptr address = 0;
  std::size_t bytes = 0;
  bool scratch = false;  // nothing depends on what a start-up stage leaves in it
};

[[nodiscard]] inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

[[nodiscard]] constexpr int tiles(int count, int per_tile) { return (count + per_tile - 1) / per_tile; }

[[nodiscard]] owned_stream create_stream();
[[nodiscard]] owned_module load_module(const void* image);
[[nodiscard]] CUfunction find_kernel(const owned_module& module, const std::string& name);
[[nodiscard]] pinned_buffer allocate_pinned(std::size_t bytes);

// Returns when the bytes are on the device.
void upload(CUdeviceptr destination, const void* source, std::size_t bytes, CUstream stream);

struct grid {
  int x = 1;
  int y = 1;
};

template <typename Arguments>
void launch(CUfunction kernel, grid blocks, int threads, CUstream stream, Arguments arguments) {
  void* parameter = &arguments;
  LLM_CUDA(cuLaunchKernel, kernel, blocks.x, blocks.y, 1, threads, 1, 1, 0, stream, &parameter, nullptr);
}

}  // namespace medusa::llm
