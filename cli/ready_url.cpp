#include "cli/ready_url.hpp"

#include <netdb.h>
#include <poll.h>
#include <strings.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <memory>

#include "support/error.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

using clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds pause_between_requests(200);
// A request may be slow: some health checks generate a token, and a server may listen long before it accepts.
constexpr std::chrono::seconds longest_request(60);

bool is_port(const std::string& text) {
  std::uint16_t port = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), port);
  return status == std::errc() && end == text.data() + text.size() && port != 0;
}

}  // namespace

url parse_url(const std::string& text) {
  const auto require = [&](bool holds, const char* otherwise) {
    if (!holds) fail("--ready-url (MEDUSA_READY_URL) is {}, and {}", in_quotes(text), otherwise);
  };
  constexpr std::string_view scheme = "http://";
  require(strncasecmp(text.c_str(), scheme.data(), scheme.size()) == 0, "must begin with http://");
  require(std::ranges::all_of(text, [](char each) { return each > ' ' && each <= '~'; }),
          "must have %-escapes for spaces and for characters outside ASCII");
  const std::string rest = text.substr(scheme.size(), text.find('#') - scheme.size());
  url result{.authority = rest.substr(0, rest.find_first_of("/?"))};
  require(result.authority.find('@') == std::string::npos, "cannot hold a user or password");
  result.target = rest.substr(result.authority.size());
  if (!result.target.starts_with('/')) result.target.insert(0, "/");

  const std::size_t colon = result.authority.ends_with(']') ? std::string::npos : result.authority.rfind(':');
  result.host = result.authority.substr(0, colon);
  result.port = colon == std::string::npos ? "80" : result.authority.substr(colon + 1);
  if (result.host.starts_with('[') && result.host.ends_with(']')) {
    result.host = result.host.substr(1, result.host.size() - 2);
  }
  require(!result.host.empty(), "must name a host");
  require(is_port(result.port), "its port must be from 1 to 65535");
  return result;
}

// A name such as localhost has several addresses, and the server may listen on any of them.
void ready_poller::connect_to_all_addresses() {
  requests_.clear();
  asked_ = clock::now();
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int status = getaddrinfo(url_.host.c_str(), url_.port.c_str(), &hints, &first); status != 0) {
    last_answer_ = gai_strerror(status);
    return;
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  for (const addrinfo* address = first; address != nullptr; address = address->ai_next) {
    descriptor opened(socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (opened &&
        (connect(opened.get(), address->ai_addr, address->ai_addrlen) == 0 || errno == EINPROGRESS)) {
      requests_.push_back({std::move(opened)});
    } else {
      last_answer_ = std::strerror(errno);
    }
  }
}

bool ready_poller::advance(request& open) {
  const auto end = [&](std::string answer) {
    last_answer_ = std::move(answer);
    open.socket = descriptor();
    return false;
  };
  if (!open.sent) {
    const std::string text =
        fmt::format("GET {} HTTP/1.1\r\nHost: {}\r\nConnection: close\r\n\r\n", url_.target, url_.authority);
    open.sent = send(open.socket.get(), text.data(), text.size(), MSG_NOSIGNAL) >= 0;
    return open.sent || errno == EAGAIN ? false : end(std::strerror(errno));
  }
  std::array<char, 4096> buffer;
  const ssize_t count = recv(open.socket.get(), buffer.data(), buffer.size(), 0);
  if (count < 0) return errno == EAGAIN ? false : end(std::strerror(errno));
  if (count == 0) return end("the connection closed with no answer");
  open.received.append(buffer.data(), count);
  if (open.received.size() < std::string_view("HTTP/1.1 200").size()) return false;
  if (!open.received.starts_with("HTTP/1.")) return end("an answer that is not HTTP");
  end("status " + open.received.substr(9, 3));
  return open.received[9] == '2';
}

bool ready_poller::advance_all(int wait_milliseconds) {
  std::vector<pollfd> waits;
  waits.reserve(requests_.size());
  for (const request& open : requests_) {
    waits.push_back({open.socket.get(), static_cast<short>(open.sent ? POLLIN : POLLOUT), 0});
  }
  if (waits.empty() || ::poll(waits.data(), waits.size(), wait_milliseconds) <= 0) return false;
  bool ready = false;
  for (std::size_t i = 0; i < waits.size(); ++i) ready |= waits[i].revents != 0 && advance(requests_[i]);
  std::erase_if(requests_, [](const request& each) { return !each.socket; });
  return ready;
}

bool ready_poller::poll() {
  const clock::duration since = clock::now() - asked_;
  if (since > longest_request || (requests_.empty() && since > pause_between_requests))
    connect_to_all_addresses();
  return advance_all(0);
}

bool ready_poller::answers_now() {
  connect_to_all_addresses();
  bool ready = false;
  while (!ready && !requests_.empty() && clock::now() - asked_ < std::chrono::seconds(2))
    ready = advance_all(100);
  requests_.clear();
  return ready;
}

}  // namespace medusa::cli
