// Requests to a server on loopback, which never block.
//
// An open-loop load needs hundreds of streams at once on a steady clock. An HTTP library would take a
// thread for each, and make `medusa` depend on that library and on OpenSSL being there.
#pragma once

#include <optional>
#include <string>

#include "evaluation/live/session.hpp"

namespace medusa::eval {

class http_call {
 public:
  // A POST if there is a body.
  http_call(const session& owner, int port, const std::string& target, const std::string& json_body = {});

  // Sends and receives what it can. True once the call has ended.
  bool advance();

  int status = 0;     // 0 until the head has come
  std::string body;   // so far; the caller may consume it
  std::string error;  // why it ended with no whole answer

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

// A streamed, greedy /v1/completions. Times are the session's.
class completion {
 public:
  completion(const session& owner, int port, const completion_request& request, double timeout);

  // True once it has ended, well or not.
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

  const session& owner_;
  double timeout_;
  http_call call_;
  std::string other_lines_;
  bool finished_ = false;
};

}  // namespace medusa::eval
