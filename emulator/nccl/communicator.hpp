// One rank's end of a communicator: its connections, and what it holds in the driver.
#pragma once

#include <list>

#include "emulator/nccl/buffers.hpp"

namespace medusa::emulator::nccl {

struct exchange;

// Pinned memory that data passes through, and the staging_view of it that kernels are given.
struct staging_area {
  [[nodiscard]] std::byte* bytes() const { return static_cast<std::byte*>(pinned.handle); }

  std::size_t size = 0;
  owned<void*, &driver_table::free_pinned> pinned;
  owned<CUdeviceptr, &driver_table::free> view;
};

// Where a capture's next call goes: after the last one, whatever streams they are in.
struct capture_state {
  std::vector<CUgraphNode> last_work;
  CUgraphNode last_record = nullptr;
};

// Made and destroyed in a driver_scope of its context.
struct device_resources {
  device_resources();

  // Graphs point at the smaller areas, so those stay.
  [[nodiscard]] const staging_area& staging(std::size_t size);

  owned<CUlibrary, &driver_table::unload_library> library;
  CUfunction pack = nullptr;
  CUfunction unpack = nullptr;
  owned<CUstream, &driver_table::destroy_stream> upload_stream;
  owned_event order;  // each launch, eager or in a graph, waits for it and then records it
  std::list<staging_area> areas;
  registered_buffers registered;
  std::map<cuuint64_t, capture_state> captures;      // by capture id
  std::vector<std::shared_ptr<exchange>> exchanges;  // those that a stream or graph may still run
};

class communicator {
 public:
  communicator(std::shared_ptr<mesh> peers, CUcontext context);

  // Fails if the communicator has failed or ended.
  void check() const;

  void finalize();
  void destroy();
  void abort();

  const std::shared_ptr<mesh> peers;
  CUctx_st* const context;
  CUdevice device = 0;

  // Held by a launch and by a release, since an abort may come from another thread.
  std::mutex mutex;
  std::unique_ptr<device_resources> resources;

 private:
  void release();

  std::atomic<bool> finalized_ = false;
};

// The thread's context. As in the runtime API, device 0's primary context stands in for none.
[[nodiscard]] CUcontext context_for_communicator();
[[nodiscard]] std::array<char, 16> current_gpu();

}  // namespace medusa::emulator::nccl
