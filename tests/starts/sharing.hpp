// How the scripts of two ranks share memory with each other.
#pragma once

#include <sys/socket.h>

#include <array>

#include "tests/starts/ranks.hpp"

namespace medusa::testing {

// Forks into two ranks that each use two GPUs. `engine` gets GPU 0, and the returned program has GPU 1.
inline program start_two_ranks_on_two_gpus(program& engine) {
  engine.become_ranks(2);
  program second("");
  second.start(nullptr, 1);
  second.buffer(0);
  engine.start();
  return second;
}

// A message on a Unix socket, with room for one file descriptor.
struct descriptor_message {
  descriptor_message() {
    *rights() = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  }
  descriptor_message(const descriptor_message&) = delete;
  descriptor_message& operator=(const descriptor_message&) = delete;

  cmsghdr* rights() { return reinterpret_cast<cmsghdr*>(control.data()); }

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

inline void send_handle(int socket, CUmemGenericAllocationHandle handle) {
  descriptor_message message;
  MUST(cuMemExportToShareableHandle(CMSG_DATA(message.rights()), handle,
                                    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
  MUST_HOLD(sendmsg(socket, &message.header, 0) == 1);
}

inline CUmemGenericAllocationHandle receive_handle(int socket) {
  descriptor_message message;
  MUST_HOLD(recvmsg(socket, &message.header, 0) == 1);
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(message.rights()), sizeof descriptor);
  CUmemGenericAllocationHandle handle = 0;
  MUST(cuMemImportFromShareableHandle(&handle, as_pointer(descriptor),
                                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
  return handle;
}

}  // namespace medusa::testing
