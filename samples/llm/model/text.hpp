// Unicode for the tokenizer.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace medusa::llm {

[[nodiscard]] bool is_utf8(std::string_view text);
[[nodiscard]] std::string to_nfc(std::string_view text);

// Byte-level vocabularies spell each byte as a printable character. Text with any other character
// in it stands for itself.
[[nodiscard]] std::string spell_byte(unsigned char byte);
[[nodiscard]] std::string bytes_spelled_by(std::string_view spelling);

// Cuts text at both ends of each match of a regular expression.
class splitter {
 public:
  explicit splitter(const std::string& pattern);
  void split(std::string_view utf8, std::vector<std::string_view>& pieces) const;

 private:
  std::shared_ptr<void> code_;
};

// Turns the bytes of successive tokens into valid UTF-8. It holds an unfinished character back, and
// puts U+FFFD for bytes that cannot be part of one.
class utf8_stream {
 public:
  [[nodiscard]] std::string add(std::string_view bytes);
  [[nodiscard]] std::string finish();

 private:
  std::string unfinished_;
};

}  // namespace medusa::llm
