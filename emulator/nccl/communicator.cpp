#include "emulator/nccl/communicator.hpp"

#include <algorithm>
#include <bit>
#include <thread>

#include "emulator/nccl/exchange.hpp"
#include "emulator/nccl/settings.hpp"
#include "emulator/nccl/staging.hpp"

extern "C" const unsigned char emulator_nccl_ptx[];

namespace medusa::emulator::nccl {
namespace {

constexpr std::size_t first_staging_bytes = 64 << 10;

CUfunction function_in(CUlibrary library, const char* name) {
  CUkernel kernel = nullptr;
  CUfunction function = nullptr;
  driver().find_kernel(&kernel, library, name);
  driver().kernel_function(&function, kernel);
  return function;
}

// The driver tells of a graph's end a little later, on a thread of its own.
bool graphs_end_soon(const device_resources& resources) {
  const deadline end = in_seconds(std::min(10, timeout_seconds()));
  const auto is_in_graph = [](const auto& one) { return one->captured && !one->retired; };
  while (std::any_of(resources.exchanges.begin(), resources.exchanges.end(), is_in_graph)) {
    if (std::chrono::steady_clock::now() > *end) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace

device_resources::device_resources() {
  driver().load_library(&library.handle, emulator_nccl_ptx, nullptr, nullptr, 0, nullptr, nullptr, 0);
  pack = function_in(library.handle, "nccl_pack");
  unpack = function_in(library.handle, "nccl_unpack");
  driver().create_stream(&upload_stream.handle, CU_STREAM_NON_BLOCKING);
  driver().create_event(&order.handle, CU_EVENT_DISABLE_TIMING);
  [[maybe_unused]] const staging_area& first = staging(first_staging_bytes);
}

const staging_area& device_resources::staging(std::size_t size) {
  if (!areas.empty() && areas.back().size >= size) return areas.back();
  std::list<staging_area> added(1);
  staging_area& area = added.front();
  area.size = std::bit_ceil(size);
  driver().allocate_pinned(&area.pinned.handle, area.size, CU_MEMHOSTALLOC_DEVICEMAP);
  driver().allocate(&area.view.handle, sizeof(staging_view));
  const staging_view view{this, static_cast<unsigned char*>(area.pinned.handle)};
  driver().upload(area.view.handle, &view, sizeof view, upload_stream.handle);
  driver().synchronize_stream(upload_stream.handle);
  areas.splice(areas.end(), added);
  return area;
}

communicator::communicator(std::shared_ptr<mesh> peers, CUcontext context)
    : peers(std::move(peers)), context(context) {
  const driver_scope scope(context);
  driver().current_device(&device);
  resources = std::make_unique<device_resources>();
}

void communicator::check() const {
  require(peers->error() == cause::none, peers->error(), "the communicator has failed");
  require(!peers->is_closed() && !finalized_, cause::usage, "the communicator has been finalized or aborted");
}

static void require_no_graphs(device_resources& resources) {
  require(graphs_end_soon(resources), cause::usage,
          "a graph that captured the communicator's calls still exists, and NVIDIA's NCCL would wait for "
          "ever. Destroy the graphs, and their executable graphs, first.");
}

void communicator::finalize() {
  check();
  const std::lock_guard lock(mutex);
  if (resources) require_no_graphs(*resources);
  const driver_scope scope(context);
  if (resources) driver().synchronize_event(resources->order.handle);
  finalized_ = true;
}

void communicator::destroy() {
  const std::lock_guard lock(mutex);
  if (!resources) return;
  require_no_graphs(*resources);
  release();
}

void communicator::abort() {
  peers->close(cause::none);
  const std::lock_guard lock(mutex);
  if (resources) release();
}

void communicator::release() {
  const driver_scope scope(context);
  driver().synchronize_event.unchecked(resources->order.handle);
  peers->close(cause::none);
  resources.reset();
}

CUcontext context_for_communicator() {
  CUcontext context = nullptr;
  driver().init(0);
  driver().current_context(&context);
  if (context != nullptr) return context;
  driver().retain_primary_context(&context, 0);
  driver().set_context(context);
  return context;
}

std::array<char, 16> current_gpu() {
  CUdevice device = 0;
  CUuuid uuid{};
  driver().current_device(&device);
  driver().device_uuid(&uuid, device);
  return std::to_array(uuid.bytes);
}

}  // namespace medusa::emulator::nccl
