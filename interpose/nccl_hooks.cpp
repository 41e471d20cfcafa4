#include "interpose/nccl_hooks.hpp"

#include "interpose/hook_state.hpp"

namespace medusa {
namespace {

ncclResult_t inside_nccl(const nccl_call& call) {
  const nccl_scope inside;
  return call();
}

ncclResult_t leave_group(const call_site& site, stage_recorder& stage, ncclResult_t status) {
  // A non-blocking communicator adds its nodes later, on another thread.
  stage.attempt([&] {
    if (stage.collectives().leave_group() && status != ncclSuccess)
      fail<unsaveable>("{} did not finish under capture", site.name);
  });
  return status;
}

}  // namespace

ncclResult_t create_communicators(const call_site& site, std::span<ncclComm_t> created,
                                  const nccl_call& call) {
  resolve_functions(called_library::nccl);
  const bool is_programs = !is_called_by_nccl(site.caller);
  const ncclResult_t status = inside_nccl(call);
  if (!is_programs || (status != ncclSuccess && status != ncclInProgress)) return status;
  // Communicators are known by their order, so each start has to create them all.
  if (stage_recorder* stage = stage_of(site)) stage->refuse("it creates an NCCL communicator");
  for (ncclComm_t one : created) session::using_cuda().process.communicators.add(one);
  return status;
}

ncclResult_t on_create_communicators(const original<decltype(&ncclCommInitAll)>& real, ncclComm_t* created,
                                     int count, const int* devices) {
  const std::size_t size = created != nullptr ? std::max(count, 0) : 0;
  return create_communicators(real, {created, size}, [&] { return real.call(created, count, devices); });
}

ncclResult_t on_destroy_communicator(const original<decltype(&ncclCommDestroy)>& real,
                                     ncclComm_t communicator) {
  session& medusa = session::using_cuda();
  if (executable_graphs* library = medusa.library()) library->destroy_graphs_of(communicator);
  medusa.process.communicators.remove(communicator);
  return inside_nccl([&] { return real.call(communicator); });
}

ncclResult_t on_group_start(const original<decltype(&ncclGroupStart)>& real) {
  if (stage_recorder* stage = stage_of(real)) stage->collectives().enter_group();
  return inside_nccl(real.call);
}

ncclResult_t on_group_end(const original<decltype(&ncclGroupEnd)>& real) {
  stage_recorder* stage = stage_of(real);
  if (stage != nullptr) stage->attempt([&] { stage->collectives().expect_group_end(); });
  const ncclResult_t status = inside_nccl(real.call);
  return stage != nullptr ? leave_group(real, *stage, status) : status;
}

ncclResult_t run_collective(const call_site& site, const live_collective& described, cudaStream_t stream,
                            const nccl_call& call) {
  stage_recorder* stage = stage_of(site);
  if (stage == nullptr) return inside_nccl(call);
  stage->collectives().enter_group();
  stage->attempt([&] { stage->collectives().add_call(described, stream); });
  return leave_group(site, *stage, inside_nccl(call));
}

}  // namespace medusa
