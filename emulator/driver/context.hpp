// Contexts, and each thread's stack of them.
#pragma once

#include <array>
#include <atomic>

#include "emulator/driver/objects.hpp"

namespace medusa::emulator {

struct stream;

struct context : object_of<object_kind::context, CUcontext> {
  // Fails if the context is destroyed or a kernel has faulted in it.
  void check() const;

  CUdevice device = 0;
  unsigned flags = 0;
  bool is_legacy = false;    // made by the cuCtxCreate from before CUDA 3.2, whose addresses have 32 bits
  std::uint64_t serial = 0;  // cuCtxGetId's answer. A primary context keeps its handle, and not this.
  CUresult fault = CUDA_SUCCESS;
  std::atomic<bool> stopped = false;  // destroyed or faulted: its kernels end, and no others start
  bool destroyed = false;
  std::vector<std::uint64_t> peers;  // the serials of contexts whose memory its kernels may use
  std::shared_ptr<stream> legacy_stream;
  std::vector<std::shared_ptr<stream>> busy_streams;
  CUfunc_cache cache_config = CU_FUNC_CACHE_PREFER_NONE;
  std::array<std::size_t, CU_LIMIT_PERSISTING_L2_CACHE_SIZE + 1> limits{1024, 1 << 20, 8 << 20, 2,
                                                                        2048, 64,      0};
};

[[nodiscard]] std::shared_ptr<context> current_context();
[[nodiscard]] std::shared_ptr<context> context_or_current(CUcontext handle);
[[nodiscard]] std::shared_ptr<context> find_context(CUcontext handle);

// For calls that need a context to be current, and have no other use for it.
inline void require_context() { [[maybe_unused]] const auto current = current_context(); }

}  // namespace medusa::emulator
