#include "emulator/nccl/settings.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "emulator/nccl/errors.hpp"

namespace medusa::emulator::nccl {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

[[noreturn]] void refuse(const char* name, const char* expected) {
  throw failure(cause::argument, std::string(name) + " is \"" + variable(name) + "\", and must " + expected);
}

std::optional<int> positive_number(std::string_view text, int most) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() && value >= 1 && value <= most ? std::optional(value)
                                                                                  : std::nullopt;
}

// A list of prefixes. After "^" they are excluded, and after "=" they are whole names.
bool selects(std::string_view list, std::string_view name) {
  const bool excluding = list.starts_with('^');
  if (excluding) list.remove_prefix(1);
  const bool exact = list.starts_with('=');
  if (exact) list.remove_prefix(1);
  while (!list.empty()) {
    const std::string_view word = list.substr(0, list.find(','));
    if (!word.empty() && (exact ? name == word : name.starts_with(word))) return !excluding;
    list.remove_prefix(std::min(list.size(), word.size() + 1));
  }
  return excluding;
}

sockaddr_in with_port(const sockaddr& host, int port) {
  sockaddr_in address{};
  std::memcpy(&address, &host, sizeof address);
  address.sin_port = htons(static_cast<std::uint16_t>(port));
  return address;
}

}  // namespace

std::optional<sockaddr_in> chosen_interface() {
  const std::string list = variable("NCCL_SOCKET_IFNAME");
  if (list.empty()) return std::nullopt;
  ifaddrs* first = nullptr;
  require(getifaddrs(&first) == 0, cause::system, "cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  for (const ifaddrs* next = first; next != nullptr; next = next->ifa_next) {
    const bool usable =
        next->ifa_addr != nullptr && next->ifa_addr->sa_family == AF_INET && (next->ifa_flags & IFF_UP) != 0;
    if (usable && selects(list, next->ifa_name)) return with_port(*next->ifa_addr, 0);
  }
  refuse("NCCL_SOCKET_IFNAME", "select an interface that is up and has an IPv4 address");
}

std::optional<sockaddr_in> chosen_rendezvous() {
  const std::string text = variable("NCCL_COMM_ID");
  if (text.empty()) return std::nullopt;
  const std::size_t colon = text.find(':');
  const auto port =
      colon == std::string::npos ? std::nullopt : positive_number(text.substr(colon + 1), 65535);
  const addrinfo wanted{.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (!port || getaddrinfo(text.substr(0, colon).c_str(), nullptr, &wanted, &found) != 0)
    refuse("NCCL_COMM_ID", "be HOST:PORT, for a host with an IPv4 address");
  const sockaddr_in address = with_port(*found->ai_addr, *port);
  freeaddrinfo(found);
  return address;
}

std::uint64_t host_identity() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  const std::string chosen = variable("NCCL_HOSTID");
  return std::hash<std::string>()(chosen.empty() ? name : chosen);
}

bool ranks_may_share_a_gpu() { return variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1"; }

int timeout_seconds() {
  const std::string text = variable("MEDUSA_EMULATOR_NCCL_TIMEOUT");
  if (text.empty()) return 120;
  if (const auto seconds = positive_number(text, 86400)) return *seconds;
  refuse("MEDUSA_EMULATOR_NCCL_TIMEOUT", "be a number of seconds from 1 to 86400");
}

}  // namespace medusa::emulator::nccl
