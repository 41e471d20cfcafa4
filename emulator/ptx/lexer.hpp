// Splits PTX text into words and punctuation. A word keeps its dots: `ld.global.f32` and `%tid.x`.
#pragma once

#include <string_view>

namespace medusa::emulator::ptx {

class lexer {
 public:
  explicit lexer(std::string_view text) : rest_(text) { next(); }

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
  [[noreturn]] void unexpected(std::string_view wanted) const;

 private:
  void skip_blanks();
  [[nodiscard]] std::size_t token_length() const;

  std::string_view rest_;
  std::string_view token_;
  unsigned line_ = 1;
};

}  // namespace medusa::emulator::ptx
