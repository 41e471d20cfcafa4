// Asks a server whether it is up.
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

class ready_probe {
 public:
  explicit ready_probe(const std::string& text) : url_(parse_url(text)) {}

  // Whether an answer of 2xx has come. Call it again and again: it asks anew when a request has failed.
  [[nodiscard]] bool poll();
  // Makes one request, and waits a moment for its answer.
  [[nodiscard]] bool answers_now();
  // "Connection refused", "status 503".
  [[nodiscard]] const std::string& last_answer() const { return last_answer_; }

 private:
  struct request {
    descriptor socket;
    bool sent = false;
    std::string received;
  };

  void connect_to_all_addresses();
  // Closes the socket once the request has an outcome. True for 2xx.
  bool advance(request& open);
  bool advance_all(int wait_milliseconds);

  url url_;
  std::vector<request> requests_;
  std::chrono::steady_clock::time_point asked_;
  std::string last_answer_ = "no answer";
};

}  // namespace medusa::cli
