#include "emulator/ptx/lexer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "emulator/ptx/syntax.hpp"

namespace medusa::emulator::ptx {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool starts_name(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$' || c == '%';
}
bool is_word(char c) { return starts_name(c) || is_digit(c) || c == '.'; }

// Counts in bytes, a piece at a time, which vectorises well.
unsigned count_lines(std::string_view text) {
  constexpr std::size_t piece = 240;
  unsigned lines = 0;
  for (; text.size() >= piece; text.remove_prefix(piece)) {
    u8 found = 0;
#pragma omp simd reduction(+ : found)
    for (std::size_t i = 0; i < piece; ++i) found += text[i] == '\n' ? 1 : 0;
    lines += found;
  }
  return lines + static_cast<unsigned>(std::ranges::count(text, '\n'));
}

}  // namespace

void throw_invalid(unsigned line, std::string_view what) {
  throw fault(fault_kind::invalid_ptx, fmt::format("invalid PTX at line {}: {}", line, what));
}

bool lexer::at_name() const { return !token_.empty() && starts_name(token_[0]); }
bool lexer::at_number() const { return !token_.empty() && is_digit(token_[0]); }

std::size_t lexer::comment_length(std::string_view text) const {
  if (text.starts_with("//")) return std::min(text.find('\n'), text.size());
  if (!text.starts_with("/*")) return 0;
  const std::size_t end = text.find("*/", 2);
  if (end == std::string_view::npos) throw_invalid(line_, "a comment does not end");
  return end + 2;
}

void lexer::skip_blanks() {
  while (!rest_.empty()) {
    if (static_cast<unsigned char>(rest_[0]) <= ' ') {
      line_ += rest_[0] == '\n' ? 1 : 0;
      rest_.remove_prefix(1);
      continue;
    }
    const std::size_t length = rest_[0] == '/' ? comment_length(rest_) : 0;
    if (length == 0) return;
    line_ += count_lines(rest_.substr(0, length));
    rest_.remove_prefix(length);
  }
}

std::size_t lexer::token_length() const {
  if (rest_.empty()) return 0;
  if (rest_[0] == '"') {
    const std::size_t end = rest_.find_first_of("\"\n", 1);
    if (end == std::string_view::npos || rest_[end] != '"') throw_invalid(line_, "a string does not end");
    return end + 1;
  }
  if (!is_word(rest_[0])) return 1;
  std::size_t length = 1;
  while (length < rest_.size()) {
    const char c = rest_[length];
    if (c == '%' || (c == '.' && rest_[0] == '.')) break;  // `.reg.b32%r` is three tokens
    const bool exponent_sign = (c == '-' || c == '+') && is_digit(rest_[0]) &&
                               (rest_[length - 1] | 0x20) == 'e' &&
                               !starts_name(rest_[1] == 'e' ? '0' : rest_[1]);
    if (c == ':' && rest_.substr(length).starts_with("::")) {
      length += 2;
    } else if (is_word(c) || exponent_sign) {
      ++length;
    } else {
      break;
    }
  }
  return length;
}

std::string_view lexer::next() {
  const std::string_view current = token_;
  skip_blanks();
  token_ = rest_.substr(0, token_length());
  rest_.remove_prefix(token_.size());
  return current;
}

std::string_view lexer::name() {
  if (!at_name()) unexpected("a name");
  return next();
}

bool lexer::accept(std::string_view token) {
  if (token_.empty() || token_[0] != token[0] || token_ != token) return false;
  next();
  return true;
}

void lexer::expect(std::string_view token) {
  if (!accept(token)) unexpected(fmt::format("'{}'", token));
}

void lexer::skip_line() {
  const unsigned current = line_;
  while (!token_.empty() && line_ == current) next();
}

void lexer::skip_past(std::string_view token) {
  while (!token_.empty() && token_ != token) next();
  expect(token);
}

std::string_view lexer::skip_block() {
  if (token_ != "{") unexpected("'{'");
  std::size_t at = 0;
  for (std::size_t depth = 1; depth > 0; ++at) {
    if (at < rest_.size()) at += std::strcspn(&rest_[at], "{}/\"");
    if (at >= rest_.size()) throw_invalid(line_, "expected '}', but the text ends");
    switch (rest_[at]) {
      case '{': ++depth; break;
      case '}': --depth; break;
      case '/': at += std::max<std::size_t>(comment_length(rest_.substr(at)), 1) - 1; break;
      case '"': at = std::min(rest_.find_first_of("\"\n", at + 1), rest_.size()); break;
      default: break;
    }
  }
  const std::string_view block(token_.begin(), rest_.begin() + at);
  line_ += count_lines(block);
  rest_.remove_prefix(at);
  next();
  return block;
}

void lexer::unexpected(std::string_view wanted) const {
  if (token_.empty()) throw_invalid(line_, fmt::format("expected {}, but the text ends", wanted));
  throw_invalid(line_, fmt::format("expected {}, found '{}'", wanted, token_.substr(0, 80)));
}

}  // namespace medusa::emulator::ptx
