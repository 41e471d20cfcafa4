#include "interpose/hooks/nccl_hooks.hpp"

#include "interpose/hooks/hook_state.hpp"

namespace medusa {
namespace {

ncclResult_t inside_nccl(const nccl_call& call) {
  const nccl_scope inside;
  return call();
}

}  // namespace

ncclResult_t create_communicators(const call_site& site, std::span<ncclComm_t> created,
                                  const nccl_call& call) {
  resolve_functions(api_provider::nccl);
  const bool is_programs = !is_called_by_nccl(site.caller);
  const ncclResult_t status = inside_nccl(call);
  if (!is_programs || (status != ncclSuccess && status != ncclInProgress)) return status;
  the_session().note_side_effect(site, side_effect::communicator);
  for (ncclComm_t one : created) process().communicators.add(one);
  return status;
}

ncclResult_t on_create_communicators(const original<decltype(&ncclCommInitAll)>& real, ncclComm_t* created,
                                     int count, const int* devices) {
  const std::size_t size = created != nullptr ? std::max(count, 0) : 0;
  return create_communicators(real, {created, size}, [&] { return real.call(created, count, devices); });
}

ncclResult_t on_destroy_communicator(const original<decltype(&ncclCommDestroy)>& real,
                                     ncclComm_t communicator) {
  the_session().note_communicator_destroying(communicator);
  process().communicators.remove(communicator);
  return inside_nccl([&] { return real.call(communicator); });
}

ncclResult_t on_group_start(const original<decltype(&ncclGroupStart)>& real) {
  the_session().note_group_starting(real);
  return inside_nccl(real.call);
}

ncclResult_t on_group_end(const original<decltype(&ncclGroupEnd)>& real) {
  return the_session().end_group(real, [&] { return inside_nccl(real.call); });
}

ncclResult_t run_collective(const call_site& site, const live_collective& described, cudaStream_t stream,
                            const nccl_call& call) {
  return the_session().run_collective(site, described, stream, [&] { return inside_nccl(call); });
}

}  // namespace medusa
