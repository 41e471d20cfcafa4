#include "interpose/hooks/allocation_hooks.hpp"

#include "interpose/hooks/driver_memory_hooks.hpp"
#include "interpose/hooks/hook_state.hpp"

namespace medusa {
namespace {

// Returns nothing if the address is outside the fixed range, so that the driver has to free it. `stream` is
// null unless the free is in stream order.
std::optional<CUresult> try_free(std::uint64_t address, memory_kind kind, CUstream stream = nullptr) {
  memory_manager& memory = process().memory;
  if (!memory.addresses().holds(address)) return std::nullopt;
  const std::optional<allocation> found = memory.find(address);
  if (!found || found->record.address != address || found->kind() != kind) return CUDA_ERROR_INVALID_VALUE;
  if (found->is_graph_owned()) return CUDA_SUCCESS;
  the_session().note_freeing(*found, stream);
  if (stream != nullptr) {
    process().stream_frees.add(address, stream);
  } else {
    memory.free(address);
    process().stream_frees.collect();
  }
  return CUDA_SUCCESS;
}

// If the allocation's placement stays in use, the second attempt throws too, and the driver serves it.
std::uint64_t allocate_when_free(const allocation_request& request) {
  process_state& state = process();
  state.stream_frees.collect();
  try {
    return state.memory.allocate(request);
  } catch (const placement_in_use& occupied) {
    state.stream_frees.wait_for(occupied.address);
    return state.memory.allocate(request);
  }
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

// Makes a call that allocates in stream order, unless the session serves it for a graph that is being
// captured.
CUresult allocate_in_stream(const call_site& site, CUdeviceptr* address, std::size_t size, CUstream given,
                            const driver_call& call) {
  session& medusa = the_session();
  CUstream stream = site.stream(given);
  const auto allocate = [&] {
    CUcontext context = nullptr;
    MEDUSA_CUDA(cuStreamGetCtx, stream, &context);
    const context_scope scope(context);
    return try_allocate(site, {.size = size, .flags = graph_owned});
  };
  const std::uint64_t taken = address == nullptr ? 0 : medusa.allocate_for_graph(stream, size, allocate);
  if (taken != 0) {
    *address = taken;
    return CUDA_SUCCESS;
  }
  const CUresult status = with_room(call);
  if (status == CUDA_SUCCESS && size != 0)
    medusa.note_obtained(site, driver_memory_kind::pool, {*address, size}, stream);
  return status;
}

}  // namespace

std::uint64_t try_allocate(const call_site& site, allocation_request request) {
  session& medusa = the_session();
  if (request.size == 0 || !medusa.is_tracking() || is_for_nccl_itself(site.caller)) return 0;
  try {
    const std::optional<std::uint32_t> device = process().devices.current();
    if (!device || !medusa.prepare_memory()) return 0;
    request.stage_id = current_stage_id();
    request.device = *device;
    const std::uint64_t address = allocate_when_free(request);
    medusa.note_allocated();
    return address;
  } catch (const error&) {
    return 0;  // a stage that depends on the driver's allocation will say why it cannot be saved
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
  return status ? *status : the_session().give_back(real, {address, 1}, [&] { return real.call(address); });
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
  return status ? *status
                : the_session().give_back(real, {address_of(pointer), 1}, [&] { return real.call(pointer); });
}

CUresult on_memory_info(const original<PFN_cuMemGetInfo_v3020>& real, std::size_t* free, std::size_t* total) {
  process().stream_frees.collect();
  return the_session().query_free_memory(free, total, [&] { return real.call(free, total); });
}

CUresult on_allocate_async(const original<PFN_cuMemAllocAsync_v11020>& real, CUdeviceptr* address,
                           std::size_t size, CUstream stream) {
  return allocate_in_stream(real, address, size, stream, [&] { return real.call(address, size, stream); });
}

CUresult on_allocate_async(const original<PFN_cuMemAllocFromPoolAsync_v11020>& real, CUdeviceptr* address,
                           std::size_t size, CUmemoryPool pool, CUstream stream) {
  return allocate_in_stream(real, address, size, stream,
                            [&] { return real.call(address, size, pool, stream); });
}

CUresult on_free_async(const original<PFN_cuMemFreeAsync_v11020>& real, CUdeviceptr address, CUstream given) {
  session& medusa = the_session();
  if (!process().memory.addresses().holds(address))
    return the_session().give_back(real, {address, 1}, [&] { return real.call(address, given); });
  CUstream stream = real.stream(given);
  const std::optional<stream_capture> capture = stream_capture_of(stream);
  if (!capture) return try_free(address, memory_kind::device, stream).value();
  if (!capture->is_active) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;

  const std::optional<allocation> found = process().memory.find(address);
  if (!found || found->record.address != address || !found->is_graph_owned()) return CUDA_ERROR_INVALID_VALUE;
  medusa.note_freed_in_graph(capture->id, stream, *found);
  return CUDA_SUCCESS;
}

}  // namespace medusa
