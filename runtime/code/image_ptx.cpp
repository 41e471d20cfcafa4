// Reads only PTX's top level, and skips whatever is in brackets: code, parameters and initial values.
#include <array>

#include "runtime/code/image_formats.hpp"
#include "support/error.hpp"

namespace medusa::image_formats {
namespace {

using character_set = std::array<bool, 256>;

consteval character_set set_of(std::string_view characters) {
  character_set set{};
  for (const char next : characters) set[static_cast<unsigned char>(next)] = true;
  return set;
}

constexpr character_set spaces = set_of(" \t\r\n\f\v");
constexpr character_set word_characters =
    set_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_$%");
constexpr character_set openers = set_of("({");
constexpr character_set closers = set_of(")}");
constexpr character_set stops_in_brackets = set_of("(){}/\"");

bool is_in(const character_set& set, char character) { return set[static_cast<unsigned char>(character)]; }

class scanner {
 public:
  explicit scanner(std::string_view text) : rest_(text) {}

  // A directive, word or sign. A string or a pair of brackets gives its first character. Empty at the end.
  std::string_view next() {
    skip_spaces_and_comments();
    const std::string_view first = rest_.substr(0, 1);
    if (first.empty()) return first;
    if (is_in(openers, first[0])) {
      skip_brackets();
    } else if (first == "\"") {
      skip_string();
    } else if (first == "." || is_in(word_characters, first[0])) {
      return take_word();
    } else {
      rest_.remove_prefix(1);
    }
    return first;
  }

  void skip_spaces_and_comments() {
    while (!rest_.empty()) {
      if (is_in(spaces, rest_[0])) {
        rest_.remove_prefix(1);
      } else if (!skip_comment()) {
        return;
      }
    }
  }

  [[nodiscard]] std::string_view rest() const { return rest_; }

 private:
  // A preprocessor's line marker counts as one.
  bool skip_comment() {
    if (rest_.starts_with("/*")) {
      const std::size_t end = rest_.find("*/", 2);
      if (end == std::string_view::npos) fail("the PTX is cut short: a comment does not end");
      rest_.remove_prefix(end + 2);
      return true;
    }
    if (!rest_.starts_with("//") && !rest_.starts_with('#')) return false;
    rest_.remove_prefix(std::min(rest_.find_first_of("\r\n"), rest_.size()));
    return true;
  }

  void skip_string() {
    for (std::size_t index = 1; index < rest_.size(); index += rest_[index] == '\\' ? 2 : 1) {
      if (rest_[index] != '"') continue;
      rest_.remove_prefix(index + 1);
      return;
    }
    fail("the PTX is cut short: a string does not end");
  }

  void skip_brackets() {
    std::size_t depth = 0;
    do {
      std::size_t plain = 0;
      while (plain < rest_.size() && !is_in(stops_in_brackets, rest_[plain])) ++plain;
      rest_.remove_prefix(plain);
      if (rest_.empty()) fail("the PTX is cut short: a bracket is not closed");
      if (rest_[0] == '"') {
        skip_string();
      } else if (!skip_comment()) {
        if (is_in(openers, rest_[0])) ++depth;
        if (is_in(closers, rest_[0])) --depth;
        rest_.remove_prefix(1);
      }
    } while (depth != 0);
  }

  std::string_view take_word() {
    std::size_t size = 1;
    while (size < rest_.size() && is_in(word_characters, rest_[size])) ++size;
    const std::string_view word = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return word;
  }

  std::string_view rest_;
};

bool is_name(std::string_view token) {
  return !token.empty() && is_in(word_characters, token[0]) && (token[0] < '0' || token[0] > '9');
}

// Reads what follows a state space, such as `.align 4 .u32 first = 1, second[2];`.
void add_declared_names(scanner& text, name_set& names) {
  bool expects_name = true;
  std::string_view previous;
  for (std::string_view token = text.next(); token != ";"; previous = token, token = text.next()) {
    if (token.empty()) fail("the PTX is cut short: a declaration does not end");
    if (token == ",") {
      expects_name = true;
    } else if (expects_name && is_name(token)) {
      names.add(token);
      expects_name = false;
    } else if (token == "<" && is_name(previous)) {
      fail("the PTX declares numbered variables, {}<...>, which cannot be listed", previous.substr(0, 100));
    }
  }
}

}  // namespace

std::string_view measure_ptx(std::string_view bytes) {
  const std::string_view text = bytes.substr(0, bytes.find('\0'));
  scanner start(text);
  start.skip_spaces_and_comments();
  if (!start.rest().starts_with(".version")) {
    fail("the image is not a fatbin, a cubin, or PTX that starts with .version");
  }
  return text;
}

void add_ptx_globals(std::string_view ptx, name_set& names) {
  scanner text(ptx);
  std::string_view previous;
  for (std::string_view token = text.next(); !token.empty(); previous = token, token = text.next()) {
    if ((token == ".global" || token == ".const") && previous != ".extern") add_declared_names(text, names);
  }
}

}  // namespace medusa::image_formats
