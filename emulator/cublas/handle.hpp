// A cuBLAS handle: its stream, its modes, and where its products get their workspace.
#pragma once

#include <mutex>
#include <optional>
#include <span>

#include "emulator/cublas/product.hpp"
#include "emulator/nccl/driver.hpp"

namespace medusa::emulator::cublas {

// What is behind the handles of both libraries, since a cublasHandle_t also serves as a cublasLtHandle_t.
class light_handle {
 public:
  // Belongs to the current context, or to device 0's primary context if there is none.
  light_handle();

  // Throws if this is no handle.
  [[nodiscard]] static light_handle& from(void* handle);

  // Gives a thread that has no context this handle's, as the runtime inside cuBLAS would.
  void enter() const;

 private:
  static constexpr std::uint64_t live = 0x73616c6275636d65;
  std::uint64_t mark_ = live;
  CUcontext context_ = nullptr;
};

class handle : public light_handle {
 public:
  handle();

  [[nodiscard]] static handle& from(cublasHandle_t given) {
    return static_cast<handle&>(light_handle::from(given));
  }

  void run(const product& of);

  // For a product of one element, whose `d` is on the host. It waits for the stream.
  void run_to_host(product of, void* result);

  CUstream stream = nullptr;
  std::optional<std::span<std::byte>> user_workspace;
  cublasPointerMode_t pointer_mode = CUBLAS_POINTER_MODE_HOST;
  cublasMath_t math_mode = CUBLAS_DEFAULT_MATH;
  cublasAtomicsMode_t atomics_mode = CUBLAS_ATOMICS_NOT_ALLOWED;
  int multiprocessor_target = 0;

 private:
  void run_in_graph_memory(const product& of, std::size_t bytes);
  void run_in_own_memory(const product& of);

  std::recursive_mutex own_memory_lock_;
  nccl::owned<CUdeviceptr, &nccl::driver_table::free> own_memory_;  // a workspace, then one result
  nccl::owned_event workspace_free_;
};

}  // namespace medusa::emulator::cublas
