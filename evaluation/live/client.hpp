// Non-blocking HTTP requests to a server on loopback.
//
// An experiment keeps hundreds of streams open, and must send each request on time. An HTTP library would
// need a thread for each stream, and would make the program depend on that library and on OpenSSL.
#pragma once

#include <optional>
#include <string>

#include "evaluation/live/harness.hpp"

namespace medusa::eval {

class http_call {
 public:
  // Sends a POST if there is a body, and otherwise a GET.
  http_call(const live_harness& harness, int port, const std::string& target,
            const std::string& json_body = {});

  // Sends and receives what it can without blocking. Returns true once the call has ended.
  bool advance();

  int status = 0;     // 0 until the response's headers have come
  std::string body;   // what has come so far; the caller may remove what it has read
  std::string error;  // set if the call ended without a whole response

 private:
  void end(std::string cause);
  void take_head();
  void take_chunks();

  descriptor socket_;
  std::string unsent_;
  std::string unread_;
  bool chunked_ = false;
  std::optional<std::size_t> bytes_left_;
};

struct completion_request {
  std::string model;        // left out if empty
  std::string prompt_json;  // a string or a list of token ids
  int max_tokens = 1;
  bool ignores_end = true;
};

// `count` token ids, or as many short words, that differ with the seed so that no prefix cache helps.
[[nodiscard]] std::string prompt_json(int count, std::uint64_t seed, bool as_text);

// One streamed request to /v1/completions, with temperature 0. Times are on the harness's clock.
class completion {
 public:
  completion(const live_harness& harness, int port, const completion_request& request, double timeout);

  // Reads what has come. Returns true once the request has succeeded or failed.
  bool advance();

  double sent;
  std::optional<double> first_token;
  std::optional<double> ended;
  int tokens = 0;
  std::string text;
  std::string error;

 private:
  void take_events();
  void take_event(const std::string& data);
  [[nodiscard]] std::string judge();

  const live_harness& harness_;
  double timeout_;
  http_call call_;
  std::string other_lines_;
  bool finished_ = false;
};

}  // namespace medusa::eval
