// The address of an abstract Unix socket. Such a socket leaves no file behind, and only processes in the same
// network namespace can reach it.
#pragma once

#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstdint>

namespace medusa {

struct socket_name {
  explicit socket_name(std::uint64_t token) {
    const std::string name = fmt::format("medusa-{:016x}", token);
    name.copy(&address.sun_path[1], name.size());
    length = offsetof(sockaddr_un, sun_path) + 1 + name.size();
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t length = 0;
};

}  // namespace medusa
