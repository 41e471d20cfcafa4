#include "emulator/ptx/lexer.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "emulator/ptx/syntax.hpp"

namespace medusa::emulator::ptx {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool starts_name(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$' || c == '%';
}
bool is_word(char c) { return starts_name(c) || is_digit(c) || c == '.'; }

}  // namespace

void throw_invalid(unsigned line, std::string_view what) {
  throw fault(fault_kind::invalid_ptx, fmt::format("invalid PTX at line {}: {}", line, what));
}

bool lexer::at_name() const { return !token_.empty() && starts_name(token_[0]); }
bool lexer::at_number() const { return !token_.empty() && is_digit(token_[0]); }

void lexer::skip_blanks() {
  while (!rest_.empty()) {
    std::size_t length = 1;
    if (rest_.starts_with("//")) {
      length = std::min(rest_.find('\n'), rest_.size());
    } else if (rest_.starts_with("/*")) {
      length = rest_.find("*/", 2);
      if (length == std::string_view::npos) throw_invalid(line_, "a comment does not end");
      length += 2;
    } else if (static_cast<unsigned char>(rest_[0]) > ' ') {
      return;
    }
    line_ += static_cast<unsigned>(std::count(rest_.begin(), rest_.begin() + length, '\n'));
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
    if (rest_.substr(length).starts_with("::")) {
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
  if (token_ != token) return false;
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

void lexer::unexpected(std::string_view wanted) const {
  if (token_.empty()) throw_invalid(line_, fmt::format("expected {}, but the text ends", wanted));
  throw_invalid(line_, fmt::format("expected {}, found '{}'", wanted, token_.substr(0, 80)));
}

}  // namespace medusa::emulator::ptx
