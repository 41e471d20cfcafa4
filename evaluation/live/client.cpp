#include "evaluation/live/client.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <random>

#include "evaluation/json.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

constexpr std::size_t none = std::string::npos;
constexpr std::size_t largest_backlog = 64 << 20;

std::optional<std::size_t> number_at(const std::string& text, std::size_t start, int base = 10) {
  std::size_t value = 0;
  start = std::min(text.find_first_not_of(' ', start), text.size());
  const auto result = std::from_chars(text.data() + start, text.data() + text.size(), value, base);
  return result.ec == std::errc() ? std::optional(value) : std::nullopt;
}

std::string body_of(const completion_request& request) {
  json_fields fields{{"prompt", request.prompt_json},
                     {"max_tokens", std::to_string(request.max_tokens)},
                     {"temperature", "0"},
                     {"stream", "true"},
                     {"stream_options", R"({"include_usage": true})"}};
  if (request.ignores_end) fields.emplace_back("ignore_eos", "true");
  if (!request.model.empty()) fields.emplace_back("model", json_string(request.model));
  return json_object(fields);
}

}  // namespace

http_call::http_call(const live_harness& harness, int port, const std::string& target,
                     const std::string& json_body)
    : socket_(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)),
      unsent_(fmt::format("{} {} HTTP/1.1\r\nHost: 127.0.0.1:{}\r\nConnection: close\r\n",
                          json_body.empty() ? "GET" : "POST", target, port)) {
  if (!json_body.empty()) {
    unsent_ += fmt::format("Content-Type: application/json\r\nContent-Length: {}\r\n", json_body.size());
  }
  unsent_ += "\r\n" + json_body;
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const auto* name = reinterpret_cast<const sockaddr*>(&address);
  if (!socket_ || (connect(socket_.get(), name, sizeof address) != 0 && errno != EINPROGRESS)) {
    end(std::strerror(errno));
    return;
  }
  const int yes = 1;
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
  harness.watch(socket_);
}

void http_call::end(std::string cause) {
  error = std::move(cause);
  socket_ = descriptor();
}

bool http_call::advance() {
  while (socket_ && !unsent_.empty()) {
    const ssize_t count = send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
    if (count < 0 && errno == EAGAIN) return false;
    if (count < 0) end(std::strerror(errno));
    if (count > 0) unsent_.erase(0, count);
  }
  std::array<char, 16384> buffer;
  while (socket_) {
    const ssize_t count = recv(socket_.get(), buffer.data(), buffer.size(), 0);
    if (count < 0 && errno == EAGAIN) return false;
    if (count <= 0) {
      const bool ends_by_closing = status != 0 && !chunked_ && !bytes_left_;
      end(count < 0         ? std::strerror(errno)
          : ends_by_closing ? ""
                            : "the connection closed before the answer ended");
      break;
    }
    unread_.append(buffer.data(), count);
    if (status == 0) take_head();
    if (status != 0 && chunked_) {
      take_chunks();
    } else if (status != 0) {
      if (bytes_left_) *bytes_left_ -= std::min(*bytes_left_, unread_.size());
      body += std::exchange(unread_, {});
      if (bytes_left_ == 0) end("");
    }
    if (unread_.size() + body.size() > largest_backlog) end("the answer is too long");
  }
  return true;
}

void http_call::take_head() {
  const std::size_t length = unread_.find("\r\n\r\n");
  if (length == none) return;
  std::string head = unread_.substr(0, length);
  unread_.erase(0, length + 4);
  std::ranges::transform(head, head.begin(),
                         [](unsigned char each) { return static_cast<char>(std::tolower(each)); });
  status = head.starts_with("http/1.") ? static_cast<int>(number_at(head, 8).value_or(0)) : 0;
  if (status == 0) end("the answer is not HTTP");
  chunked_ = head.find("\ntransfer-encoding:") != none;
  constexpr std::string_view length_field = "\ncontent-length:";
  if (const std::size_t at = head.find(length_field); at != none)
    bytes_left_ = number_at(head, at + length_field.size());
}

// Each chunk is its size in hexadecimal, CRLF, the bytes and CRLF. The last has size 0.
void http_call::take_chunks() {
  for (std::size_t line = 0; socket_ && (line = unread_.find("\r\n")) != none;) {
    const std::optional<std::size_t> size = number_at(unread_, 0, 16);
    if (!size || *size > largest_backlog) return end("the answer has a malformed chunk");
    if (*size == 0) return end("");
    if (unread_.size() < line + *size + 4) return;
    body.append(unread_, line + 2, *size);
    unread_.erase(0, line + *size + 4);
  }
}

std::string prompt_json(int count, std::uint64_t seed, bool as_text) {
  // Every vocabulary has these ids, and most have one token for each of these words.
  constexpr int lowest_id = 32;
  constexpr int ids = 95;
  constexpr std::array words{"the", "of", "and", "to", "in", "is", "it",
                             "on",  "as", "at",  "by", "we", "or", "so"};
  std::mt19937_64 random(seed);
  std::vector<std::string> items;
  std::string text;
  for (int i = 0; i < count; ++i) {
    if (as_text) {
      text += fmt::format("{}{}", i == 0 ? "" : " ", words[random() % words.size()]);
    } else {
      items.push_back(std::to_string(lowest_id + random() % ids));
    }
  }
  return as_text ? json_string(text) : json_list(items);
}

completion::completion(const live_harness& harness, int port, const completion_request& request,
                       double timeout)
    : sent(harness.now()),
      harness_(harness),
      timeout_(timeout),
      call_(harness, port, "/v1/completions", body_of(request)) {}

bool completion::advance() {
  if (ended) return true;
  const bool is_over = call_.advance();
  try {
    if (is_over) call_.body += '\n';
    if (call_.status == 200) take_events();
    if (is_over) error = judge();
  } catch (const medusa::error& problem) {
    error = problem.what();
  }
  if (!is_over && harness_.now() - sent > timeout_)
    error = fmt::format("no whole answer in {:g} s (--timeout)", timeout_);
  if (is_over || !error.empty()) ended = harness_.now();
  return ended.has_value();
}

void completion::take_events() {
  for (std::size_t length = 0; (length = call_.body.find('\n')) != none; call_.body.erase(0, length + 1)) {
    const std::string line = call_.body.substr(0, length);
    if (line.starts_with("data:")) {
      take_event(line.substr(5));
    } else if (!first_token) {
      other_lines_ += line;
    }
  }
}

void completion::take_event(const std::string& data) {
  if (data.find('{') == none && data.find("[DONE]") != none) {
    finished_ = true;
    return;
  }
  const json_document event(data);
  if (event.has("/error")) fail("the server sent the error {}", in_quotes(event.dump("/error")));
  if (event.list_size("/choices") != 0) {
    const std::string piece = event.text("/choices/0/text").value_or("");
    const bool is_last = event.has("/choices/0/finish_reason");
    if (event.dump("/choices/0/finish_reason") == "\"abort\"") fail("the server aborted the request");
    // A token can have no text, when it is part of a character or is the model's end mark.
    if (!first_token) first_token = harness_.now();
    if (!is_last || !piece.empty()) ++tokens;
    text += piece;
    finished_ |= is_last;
  }
  if (const std::optional<double> stated = event.number("/usage/completion_tokens")) {
    tokens = static_cast<int>(std::clamp(*stated, 0.0, 1e9));
  }
}

std::string completion::judge() {
  if (call_.status != 0 && call_.status != 200) {
    return fmt::format("status {}: {}", call_.status, in_quotes(call_.body.substr(0, call_.body.size() - 1)));
  }
  // A server that does not stream sends one object, whose first token comes with its last.
  if (!first_token && call_.error.empty() && other_lines_.starts_with('{')) {
    take_event(other_lines_);
    finished_ = true;
  }
  if (finished_ && first_token) return "";
  return !call_.error.empty() ? call_.error
         : first_token        ? "the stream ended early"
                              : "the answer has no token";
}

}  // namespace medusa::eval
