#include "emulator/cublas/handle.hpp"

namespace medusa::emulator::cublas {
namespace {

using nccl::driver;
using nccl::entry_point;

constexpr std::size_t own_workspace_bytes = 4 << 20;

struct stream_calls {
  entry_point<PFN_cuStreamIsCapturing_v10000> is_capturing{"cuStreamIsCapturing", 10000};
  entry_point<PFN_cuMemAllocAsync_v11020> allocate{"cuMemAllocAsync", 11020};
  entry_point<PFN_cuMemFreeAsync_v11020> free{"cuMemFreeAsync", 11020};
  entry_point<PFN_cuMemcpyDtoHAsync_v3020> download{"cuMemcpyDtoHAsync", 3020};
};

const stream_calls& in_stream() {
  static const stream_calls calls;
  return calls;
}

bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  in_stream().is_capturing(stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace

light_handle::light_handle() {
  driver().init(0);
  driver().current_context(&context_);
  if (context_ == nullptr) driver().retain_primary_context(&context_, 0);
  enter();
}

light_handle& light_handle::from(void* handle) {
  auto* const found = static_cast<light_handle*>(handle);
  if (found == nullptr || found->mark_ != live)
    throw failure(CUBLAS_STATUS_NOT_INITIALIZED, "this is no handle");
  return *found;
}

void light_handle::enter() const {
  CUcontext current = nullptr;
  driver().current_context(&current);
  if (current == nullptr) driver().set_context(context_);
}

handle::handle() {
  driver().allocate(&own_memory_.handle, own_workspace_bytes + sizeof(double));
  driver().create_event(&workspace_free_.handle, CU_EVENT_DISABLE_TIMING);
}

void handle::run(const product& of) {
  enter();
  const std::size_t bytes = workspace_wanted(of);
  if (bytes == 0 || bytes > (user_workspace ? user_workspace->size() : own_workspace_bytes)) {
    launch(of, nullptr, stream);
  } else if (user_workspace) {
    launch(of, user_workspace->data(), stream);
  } else if (is_capturing(stream)) {
    run_in_graph_memory(of, bytes);
  } else {
    run_in_own_memory(of);
  }
}

void handle::run_to_host(product of, void* result) {
  enter();
  const std::lock_guard lock(own_memory_lock_);
  const CUdeviceptr on_device = own_memory_.handle + own_workspace_bytes;
  of.d.address = reinterpret_cast<void*>(on_device);
  run(of);
  in_stream().download(result, on_device, size_of(of.output), stream);
  driver().synchronize_stream(stream);
}

// A graph may be launched at any time, so it cannot share the handle's workspace.
void handle::run_in_graph_memory(const product& of, std::size_t bytes) {
  CUdeviceptr workspace = 0;
  in_stream().allocate(&workspace, bytes, stream);
  launch(of, reinterpret_cast<void*>(workspace), stream);
  in_stream().free(workspace, stream);
}

// The last product to use the workspace may have been in another stream.
void handle::run_in_own_memory(const product& of) {
  const std::lock_guard lock(own_memory_lock_);
  driver().wait_for_event(stream, workspace_free_.handle, 0);
  launch(of, reinterpret_cast<void*>(own_memory_.handle), stream);
  driver().record_event(workspace_free_.handle, stream);
}

}  // namespace medusa::emulator::cublas
