#include "interpose/allocation_hooks.hpp"

#include "interpose/driver_memory_hooks.hpp"
#include "interpose/hook_state.hpp"

namespace medusa {
namespace {

// Nothing if the address is not Medusa's.
std::optional<CUresult> try_free(std::uint64_t address, memory_kind kind) {
  memory_manager& memory = session::using_cuda().process.memory;
  if (!memory.addresses().holds(address)) return std::nullopt;
  const std::optional<allocation> found = memory.find(address);
  if (!found || found->record.address != address || found->kind() != kind) return CUDA_ERROR_INVALID_VALUE;
  if (found->is_graph_owned()) return CUDA_SUCCESS;
  note_release(*found);
  if (session::get().recording_stage() != nullptr) session::get().recording()->scramble(*found);
  memory.free(address);
  return CUDA_SUCCESS;
}

std::uint64_t try_allocate_pinned(const call_site& site, void** pointer, std::size_t size, unsigned flags) {
  constexpr unsigned known_flags =
      CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
  if (pointer == nullptr || (flags & ~known_flags) != 0) return 0;
  const std::uint64_t address =
      try_allocate(site, {.kind = memory_kind::pinned, .size = size, .flags = flags});
  if (address != 0) *pointer = pointer_to(address);
  return address;
}

// An allocation node's address is the driver's choice, so a stage's captures get plain memory instead.
bool try_allocate_for_graph(const call_site& site, CUdeviceptr* address, std::size_t size, CUstream given) {
  stage_recorder* stage = session::using_cuda().recording_stage();
  if (stage == nullptr || address == nullptr) return false;
  CUstream stream = site.stream(given);
  const std::optional<stream_capture> capture = capture_of(stream);
  if (!capture || !capture->is_active) return false;
  std::uint64_t taken = stage->reuse(capture->id, stream, size);
  if (taken == 0) {
    CUcontext context = nullptr;
    MEDUSA_CUDA(cuStreamGetCtx, stream, &context);
    const context_scope scope(context);
    taken = try_allocate(site, {.size = size, .flags = graph_owned});
  }
  if (taken == 0) return false;
  stage->note_graph_memory(capture->id, {taken, size});
  *address = taken;
  return true;
}

}  // namespace

std::uint64_t try_allocate(const call_site& site, allocation_request request) {
  session& medusa = session::using_cuda();
  if (request.size == 0 || !medusa.is_tracking() || is_called_by_nccl(site.caller)) return 0;
  try {
    const std::optional<std::uint32_t> device = medusa.process.devices.current();
    if (!device || !medusa.prepare_memory()) return 0;
    if (recorder* recording = medusa.recording()) recording->note_progress();
    request.stage_id = session::stage_id();
    request.device = *device;
    const std::uint64_t address = medusa.process.memory.allocate(request);
    if (graph_preparer* preparer = medusa.preparer()) preparer->note_progress();
    return address;
  } catch (const error&) {
    return 0;  // a stage that depends on it will say so
  }
}

void note_release(const allocation& released) {
  session& medusa = session::get();
  if (recorder* recording = medusa.recording()) recording->note_freed(released);
  stage_recorder* stage = medusa.recording_stage();
  if (stage != nullptr) stage->note_gone(released.addresses());
  if (stage != nullptr && released.stage_id() != session::stage_id()) {
    stage->refuse(fmt::format("it frees {}, which it did not allocate", describe(released.record)));
  }
}

CUresult on_allocate(const original<PFN_cuMemAlloc_v3020>& real, CUdeviceptr* address, std::size_t size) {
  const std::uint64_t taken = address == nullptr ? 0 : try_allocate(real, {.size = size});
  if (taken == 0) {
    const CUresult status = with_room([&] { return real.call(address, size); });
    return note_obtained(real, status, driver_memory_kind::device, address, size);
  }
  *address = taken;
  return CUDA_SUCCESS;
}

CUresult on_allocate_pitched(const original<PFN_cuMemAllocPitch_v3020>& real, CUdeviceptr* address,
                             std::size_t* pitch, std::size_t width, std::size_t height,
                             unsigned element_size) {
  const std::uint64_t row = round_up(width, 512);
  std::uint64_t size = 0;
  const bool is_valid = address != nullptr && pitch != nullptr &&
                        (element_size == 4 || element_size == 8 || element_size == 16) &&
                        !__builtin_mul_overflow(row, height, &size);
  const std::uint64_t taken = is_valid ? try_allocate(real, {.size = size}) : 0;
  if (taken == 0) {
    const CUresult status = with_room([&] { return real.call(address, pitch, width, height, element_size); });
    if (status != CUDA_SUCCESS) return status;
    return note_obtained(real, status, driver_memory_kind::device, address, *pitch * height);
  }
  *address = taken;
  *pitch = row;
  return CUDA_SUCCESS;
}

CUresult on_free(const original<PFN_cuMemFree_v3020>& real, CUdeviceptr address) {
  const std::optional<CUresult> status = try_free(address, memory_kind::device);
  return status ? *status : give_back(real, {address, 1}, [&] { return real.call(address); });
}

CUresult on_allocate_host(const original<PFN_cuMemAllocHost_v3020>& real, void** pointer, std::size_t size) {
  if (try_allocate_pinned(real, pointer, size, 0) != 0) return CUDA_SUCCESS;
  return note_obtained(real, real.call(pointer, size), driver_memory_kind::pinned, pointer, size);
}

CUresult on_allocate_host(const original<PFN_cuMemHostAlloc_v2020>& real, void** pointer, std::size_t size,
                          unsigned flags) {
  if (try_allocate_pinned(real, pointer, size, flags) != 0) return CUDA_SUCCESS;
  return note_obtained(real, real.call(pointer, size, flags), driver_memory_kind::pinned, pointer, size);
}

CUresult on_free_host(const original<PFN_cuMemFreeHost_v2000>& real, void* pointer) {
  const std::optional<CUresult> status = try_free(address_of(pointer), memory_kind::pinned);
  return status ? *status : give_back(real, {address_of(pointer), 1}, [&] { return real.call(pointer); });
}

// In a normal start a stage's graphs would have their memory by now, so the program must not plan on it.
// Graphs that were prepared for a program with no stages would not, so it may.
CUresult on_memory_info(const original<PFN_cuMemGetInfo_v3020>& real, std::size_t* free, std::size_t* total) {
  session& medusa = session::using_cuda();
  const std::uint64_t promised =
      medusa.library() != nullptr ? medusa.library()->unbuilt_bytes(current_context()) : 0;
  const graph_preparer* preparer = medusa.preparer();
  const std::uint64_t early = preparer != nullptr ? preparer->held_bytes(current_context()) : 0;
  const CUresult status = real.call(free, total);
  if (stage_recorder* stage = medusa.recording_stage()) stage->note_free_memory_query();
  if (status != CUDA_SUCCESS || free == nullptr) return status;
  *free = *free - std::min(*free, promised) + early;
  if (total != nullptr) *free = std::min(*free, *total);
  if (graph_recorder* recording = medusa.recording_graphs()) recording->note_free_memory(*free);
  if (unstaged_start* start = medusa.unstaged()) start->note_free_memory_query();
  return status;
}

CUresult on_allocate_async(const original<PFN_cuMemAllocAsync_v11020>& real, CUdeviceptr* address,
                           std::size_t size, CUstream stream) {
  if (try_allocate_for_graph(real, address, size, stream)) return CUDA_SUCCESS;
  const CUresult status = with_room([&] { return real.call(address, size, stream); });
  return note_obtained_in_stream(real, status, address, size, stream);
}

CUresult on_allocate_async(const original<PFN_cuMemAllocFromPoolAsync_v11020>& real, CUdeviceptr* address,
                           std::size_t size, CUmemoryPool pool, CUstream stream) {
  if (try_allocate_for_graph(real, address, size, stream)) return CUDA_SUCCESS;
  const CUresult status = with_room([&] { return real.call(address, size, pool, stream); });
  return note_obtained_in_stream(real, status, address, size, stream);
}

CUresult on_free_async(const original<PFN_cuMemFreeAsync_v11020>& real, CUdeviceptr address, CUstream given) {
  session& medusa = session::using_cuda();
  if (!medusa.process.memory.addresses().holds(address))
    return give_back(real, {address, 1}, [&] { return real.call(address, given); });
  CUstream stream = real.stream(given);
  const std::optional<stream_capture> capture = capture_of(stream);
  if (!capture || !capture->is_active) return try_free(address, memory_kind::device).value();

  const std::optional<allocation> found = medusa.process.memory.find(address);
  if (!found || found->record.address != address || !found->is_graph_owned()) return CUDA_ERROR_INVALID_VALUE;
  if (stage_recorder* stage = medusa.recording_stage()) stage->keep_for_reuse(capture->id, stream, *found);
  return CUDA_SUCCESS;
}

}  // namespace medusa
