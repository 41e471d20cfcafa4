// Byte-level byte-pair encoding, as SmolLM2, Qwen2 and Llama 3 use it.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "samples/llm/model/text.hpp"

namespace medusa::llm {

struct tokenizer_rules {
  struct merge {
    int priority = 0;  // lowest first
    int result = 0;
  };
  struct added_token {
    std::string text;
    int id = 0;
  };

  [[nodiscard]] static std::uint64_t pair(std::uint64_t left, std::uint64_t right) {
    return left << 32 | right;
  }

  std::vector<added_token> added_tokens;  // found in the text before anything else
  bool nfc = false;
  std::vector<splitter> splitters;
  std::unordered_map<std::string, int> whole_words;  // those that skip merging
  std::array<int, 256> token_of_byte{};              // -1 for a byte that the vocabulary leaves out
  std::unordered_map<std::uint64_t, merge> merges;
  std::vector<int> prefix;  // tokens around every prompt
  std::vector<int> suffix;
  std::vector<std::string> bytes_of_token;  // empty for a special token
};

// Reads a tokenizer.json.
[[nodiscard]] tokenizer_rules read_tokenizer(const std::filesystem::path& path);

// Each byte is the token with its value.
[[nodiscard]] tokenizer_rules byte_tokenizer();

class tokenizer {
 public:
  explicit tokenizer(tokenizer_rules rules);

  [[nodiscard]] std::vector<int> encode(std::string_view text) const;

  // A ChatML conversation with `message` as the user's turn and the assistant's turn begun.
  [[nodiscard]] std::vector<int> encode_chat(std::string_view message) const;

  // Not always whole characters: pass them through a utf8_stream.
  [[nodiscard]] std::string_view bytes_of(int token) const;
  [[nodiscard]] std::string decode(const std::vector<int>& tokens) const;

 private:
  void append_text(std::string_view text, std::vector<int>& tokens) const;
  void append_plain_text(std::string_view text, std::vector<int>& tokens) const;
  void append_word(std::string_view word, std::vector<int>& tokens) const;

  tokenizer_rules rules_;
};

}  // namespace medusa::llm
