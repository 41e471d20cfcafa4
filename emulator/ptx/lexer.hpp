// Splits PTX text into words and punctuation. A word keeps its dots: `ld.global.f32` and `%tid.x`.
#pragma once

#include <string_view>

namespace medusa::emulator::ptx {

class lexer {
 public:
  // The text is a part of a std::string, so a null character follows it somewhere.
  explicit lexer(std::string_view text, unsigned line = 1) : rest_(text), line_(line) { next(); }

  [[nodiscard]] std::string_view peek() const { return token_; }  // empty at the end
  [[nodiscard]] unsigned line() const { return line_; }
  [[nodiscard]] bool at_name() const;
  [[nodiscard]] bool at_number() const;

  std::string_view next();
  std::string_view name();
  bool accept(std::string_view token);
  void expect(std::string_view token);
  void skip_line();
  void skip_past(std::string_view token);
  std::string_view skip_block();  // from `{` past its `}`, without making tokens; returns that text
  [[noreturn]] void unexpected(std::string_view wanted) const;

 private:
  void skip_blanks();
  [[nodiscard]] std::size_t comment_length(std::string_view text) const;  // 0 if it starts with none
  [[nodiscard]] std::size_t token_length() const;

  std::string_view rest_;
  std::string_view token_;
  unsigned line_;
};

}  // namespace medusa::emulator::ptx
