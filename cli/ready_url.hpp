// Asks the URL that --ready-url gives whether the server is up.
//
// This needs only the status line of a plain GET, without blocking. An HTTP library would make `medusa`,
// which is the entry point of other people's containers, depend on that library and on OpenSSL being there.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "support/file.hpp"

namespace medusa::cli {

struct url {
  std::string authority;  // the host and port, as written
  std::string host;
  std::string port;
  std::string target;
};

// Throws unless it is http://HOST[:PORT][/PATH].
[[nodiscard]] url parse_url(const std::string& text);

class ready_poller {
 public:
  explicit ready_poller(const std::string& text) : url_(parse_url(text)) {}

  // Returns whether a 2xx answer has come, without blocking. Call it repeatedly: it sends a new request when
  // the last one has failed.
  [[nodiscard]] bool poll();
  // Sends one request, and returns whether a 2xx answer comes within two seconds.
  [[nodiscard]] bool answers_now();
  // How the last request ended, such as "Connection refused" or "status 503".
  [[nodiscard]] const std::string& last_answer() const { return last_answer_; }

 private:
  struct request {
    descriptor socket;
    bool sent = false;
    std::string received;
  };

  void connect_to_all_addresses();
  // Sends or receives what it can, and closes the socket once the request has ended. Returns true for 2xx.
  bool advance(request& open);
  bool advance_all(int wait_milliseconds);

  url url_;
  std::vector<request> requests_;
  std::chrono::steady_clock::time_point asked_;
  std::string last_answer_ = "no answer";
};

}  // namespace medusa::cli
