#include "interpose/hooks/nccl_hooks.hpp"

#include "interpose/hooks/hook_state.hpp"

namespace medusa {
namespace {

ncclResult_t inside_nccl(const nccl_call& call) {
  const nccl_scope inside;
  return call();
}

// Makes a call that changes what is registered, and then `note`s the change. A stage with such a call always
// runs, since the program keeps the handle, and since NCCL chooses a collective's path by what is registered.
ncclResult_t change_registrations(const call_site& site, const nccl_call& call,
                                  const std::function<void()>& note) {
  const bool is_programs = !is_called_by_nccl(site.caller);
  const ncclResult_t status = inside_nccl(call);
  if (!is_programs || (status != ncclSuccess && status != ncclInProgress)) return status;
  the_session().note_side_effect(site, side_effect::lasting);
  note();
  return status;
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

// NCCL makes the memory itself, and only its addresses are Medusa's. A stage that calls this always runs,
// because ncclMemFree expects the handle that NCCL made.
ncclResult_t on_nccl_allocate(const original<decltype(&ncclMemAlloc)>& real, void** pointer,
                              std::size_t size) {
  const bool is_programs = !is_called_by_nccl(real.caller);
  if (is_programs) the_session().note_side_effect(real, side_effect::lasting);
  const nccl_scope inside(is_programs);
  return real.call(pointer, size);
}

ncclResult_t on_register_buffer(const original<decltype(&ncclCommRegister)>& real, ncclComm_t communicator,
                                void* buffer, std::size_t size, void** handle) {
  return change_registrations(
      real, [&] { return real.call(communicator, buffer, size, handle); },
      [&] { process().communicators.add_registration(communicator, {address_of(buffer), size}, *handle); });
}

ncclResult_t on_register_window(const original<decltype(&ncclCommWindowRegister)>& real,
                                ncclComm_t communicator, void* buffer, std::size_t size, ncclWindow_t* window,
                                int flags) {
  const registration_record record{address_of(buffer), size, true, static_cast<std::uint32_t>(flags)};
  return change_registrations(
      real, [&] { return real.call(communicator, buffer, size, window, flags); },
      [&] { process().communicators.add_registration(communicator, record, *window); });
}

ncclResult_t on_deregister(const original<decltype(&ncclCommDeregister)>& real, ncclComm_t communicator,
                           void* handle) {
  return change_registrations(
      real, [&] { return real.call(communicator, handle); },
      [&] { process().communicators.remove_registration(communicator, false, handle); });
}

ncclResult_t on_deregister(const original<decltype(&ncclCommWindowDeregister)>& real, ncclComm_t communicator,
                           ncclWindow_t window) {
  return change_registrations(
      real, [&] { return real.call(communicator, window); },
      [&] { process().communicators.remove_registration(communicator, true, window); });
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
