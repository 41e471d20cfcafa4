// Calls that create and destroy NCCL's communicators, register buffers with them, and run collectives on
// them.
#pragma once

#include <span>

#include "interpose/session/original.hpp"
#include "runtime/ranks/collectives.hpp"

namespace medusa {

ncclResult_t create_communicators(const call_site& site, std::span<ncclComm_t> created,
                                  const nccl_call& call);
ncclResult_t run_collective(const call_site& site, const live_collective& described, cudaStream_t stream,
                            const nccl_call& call);

ncclResult_t on_create_communicators(const original<decltype(&ncclCommInitAll)>& real, ncclComm_t* created,
                                     int count, const int* devices);
ncclResult_t on_destroy_communicator(const original<decltype(&ncclCommDestroy)>& real,
                                     ncclComm_t communicator);
ncclResult_t on_nccl_allocate(const original<decltype(&ncclMemAlloc)>& real, void** pointer,
                              std::size_t size);
ncclResult_t on_register_buffer(const original<decltype(&ncclCommRegister)>& real, ncclComm_t communicator,
                                void* buffer, std::size_t size, void** handle);
ncclResult_t on_register_window(const original<decltype(&ncclCommWindowRegister)>& real,
                                ncclComm_t communicator, void* buffer, std::size_t size, ncclWindow_t* window,
                                int flags);
ncclResult_t on_deregister(const original<decltype(&ncclCommDeregister)>& real, ncclComm_t communicator,
                           void* handle);
ncclResult_t on_deregister(const original<decltype(&ncclCommWindowDeregister)>& real, ncclComm_t communicator,
                           ncclWindow_t window);
ncclResult_t on_group_start(const original<decltype(&ncclGroupStart)>& real);
ncclResult_t on_group_end(const original<decltype(&ncclGroupEnd)>& real);

template <typename Function, typename... Rest>
ncclResult_t on_create_communicator(const original<Function>& real, ncclComm_t* created, Rest... rest) {
  return create_communicators(real, {created, created != nullptr ? 1U : 0U},
                              [&] { return real.call(created, rest...); });
}

template <typename Function, typename Members, typename... Rest>
ncclResult_t on_derive_communicator(const original<Function>& real, ncclComm_t parent, Members members,
                                    int number, ncclComm_t* created, Rest... rest) {
  return create_communicators(real, {created, created != nullptr ? 1U : 0U},
                              [&] { return real.call(parent, members, number, created, rest...); });
}

inline live_collective describe_call(collective operation, const void* send, const void* receive,
                                     std::size_t count, ncclDataType_t type, ncclRedOp_t reduction, int peer,
                                     ncclComm_t communicator) {
  return {{.operation = operation,
           .count = count,
           .data_type = type,
           .reduction = reduction,
           .peer = static_cast<std::uint32_t>(peer)},
          communicator,
          address_of(send),
          address_of(receive)};
}

template <collective Operation, typename Function>
ncclResult_t on_reduction(const original<Function>& real, const void* send, void* receive, std::size_t count,
                          ncclDataType_t type, ncclRedOp_t reduction, ncclComm_t communicator,
                          cudaStream_t stream) {
  return run_collective(
      real, describe_call(Operation, send, receive, count, type, reduction, 0, communicator), stream,
      [&] { return real.call(send, receive, count, type, reduction, communicator, stream); });
}

template <typename Function>
ncclResult_t on_reduce(const original<Function>& real, const void* send, void* receive, std::size_t count,
                       ncclDataType_t type, ncclRedOp_t reduction, int root, ncclComm_t communicator,
                       cudaStream_t stream) {
  return run_collective(
      real, describe_call(collective::reduce, send, receive, count, type, reduction, root, communicator),
      stream, [&] { return real.call(send, receive, count, type, reduction, root, communicator, stream); });
}

template <collective Operation, typename Function>
ncclResult_t on_exchange(const original<Function>& real, const void* send, void* receive, std::size_t count,
                         ncclDataType_t type, ncclComm_t communicator, cudaStream_t stream) {
  return run_collective(real, describe_call(Operation, send, receive, count, type, ncclSum, 0, communicator),
                        stream, [&] { return real.call(send, receive, count, type, communicator, stream); });
}

template <collective Operation, typename Function>
ncclResult_t on_rooted(const original<Function>& real, const void* send, void* receive, std::size_t count,
                       ncclDataType_t type, int root, ncclComm_t communicator, cudaStream_t stream) {
  return run_collective(
      real, describe_call(Operation, send, receive, count, type, ncclSum, root, communicator), stream,
      [&] { return real.call(send, receive, count, type, root, communicator, stream); });
}

template <collective Operation, typename Function, typename Buffer>
ncclResult_t on_one_buffer(const original<Function>& real, Buffer buffer, std::size_t count,
                           ncclDataType_t type, int peer, ncclComm_t communicator, cudaStream_t stream) {
  const void* send = Operation != collective::receive ? buffer : nullptr;
  const void* receive = Operation != collective::send ? buffer : nullptr;
  return run_collective(real,
                        describe_call(Operation, send, receive, count, type, ncclSum, peer, communicator),
                        stream, [&] { return real.call(buffer, count, type, peer, communicator, stream); });
}

}  // namespace medusa
