#include "samples/llm/model/tokenizer.hpp"

#include <algorithm>
#include <queue>

#include "samples/llm/log.hpp"

namespace medusa::llm {

tokenizer_rules byte_tokenizer() {
  tokenizer_rules rules;
  for (int byte = 0; byte < 256; ++byte) {
    rules.token_of_byte[byte] = byte;
    rules.bytes_of_token.emplace_back(1, static_cast<char>(byte));
  }
  return rules;
}

tokenizer::tokenizer(tokenizer_rules rules) : rules_(std::move(rules)) {
  std::ranges::sort(rules_.added_tokens, std::greater(), [](const auto& added) { return added.text.size(); });
}

std::vector<int> tokenizer::encode(std::string_view text) const {
  std::vector<int> tokens = rules_.prefix;
  append_text(text, tokens);
  tokens.insert(tokens.end(), rules_.suffix.begin(), rules_.suffix.end());
  return tokens;
}

std::vector<int> tokenizer::encode_chat(std::string_view message) const {
  for (const char* marker : {"<|im_start|>", "<|im_end|>"}) {
    if (std::ranges::count(rules_.added_tokens, marker, &tokenizer_rules::added_token::text) == 0) {
      fail("--chat needs a ChatML model, and this one has no {} token", marker);
    }
  }
  std::vector<int> tokens;
  append_text(fmt::format("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", message), tokens);
  return tokens;
}

std::string_view tokenizer::bytes_of(int token) const {
  // A model's vocabulary is often padded beyond its tokenizer's.
  return token < std::ssize(rules_.bytes_of_token) ? rules_.bytes_of_token[token] : std::string_view();
}

std::string tokenizer::decode(const std::vector<int>& tokens) const {
  utf8_stream stream;
  std::string text;
  for (const int token : tokens) text += stream.add(bytes_of(token));
  return text + stream.finish();
}

void tokenizer::append_text(std::string_view text, std::vector<int>& tokens) const {
  if (!is_utf8(text)) fail("the prompt is not valid UTF-8");
  std::size_t plain = 0;
  while (plain < text.size()) {
    const auto added = std::ranges::find_if(rules_.added_tokens, [&](const auto& candidate) {
      return candidate.text[0] == text[plain] && text.substr(plain).starts_with(candidate.text);
    });
    if (added == rules_.added_tokens.end()) {
      ++plain;
      continue;
    }
    append_plain_text(text.substr(0, plain), tokens);
    tokens.push_back(added->id);
    text.remove_prefix(std::exchange(plain, 0) + added->text.size());
  }
  append_plain_text(text, tokens);
}

void tokenizer::append_plain_text(std::string_view text, std::vector<int>& tokens) const {
  if (text.empty()) return;
  const std::string normalized = rules_.nfc ? to_nfc(text) : std::string(text);
  std::vector<std::string_view> words = {normalized};
  for (const splitter& step : rules_.splitters) {
    for (const std::string_view piece : std::exchange(words, {})) step.split(piece, words);
  }
  for (const std::string_view word : words) append_word(word, tokens);
}

// Applies the best merge, leftmost first, until none is left. The word is a linked list and the
// candidates are a heap, so that a very long word does not take quadratic time.
void tokenizer::append_word(std::string_view word, std::vector<int>& tokens) const {
  if (const auto whole = rules_.whole_words.find(std::string(word)); whole != rules_.whole_words.end()) {
    tokens.push_back(whole->second);
    return;
  }
  struct symbol {
    int token;  // -1 once merged into the one before
    int previous;
    int next;
  };
  std::vector<symbol> symbols;
  for (const unsigned char byte : word) {
    const int index = static_cast<int>(symbols.size());
    if (rules_.token_of_byte[byte] >= 0)
      symbols.push_back({rules_.token_of_byte[byte], index - 1, index + 1});
  }
  const int end = static_cast<int>(symbols.size());
  const auto merge_at = [&](int left) -> const tokenizer_rules::merge* {
    if (left < 0 || symbols[left].token < 0 || symbols[left].next == end) return nullptr;
    const auto found =
        rules_.merges.find(tokenizer_rules::pair(symbols[left].token, symbols[symbols[left].next].token));
    return found == rules_.merges.end() ? nullptr : &found->second;
  };
  using candidate = std::pair<int, int>;  // priority and position
  std::priority_queue<candidate, std::vector<candidate>, std::greater<>> candidates;
  const auto consider = [&](int left) {
    if (const auto* merge = merge_at(left)) candidates.emplace(merge->priority, left);
  };

  for (int left = 0; left < end; ++left) consider(left);
  while (!candidates.empty()) {
    const auto [priority, left] = candidates.top();
    candidates.pop();
    const auto* merge = merge_at(left);
    if (merge == nullptr || merge->priority != priority) continue;  // a neighbour has changed since
    symbol& right = symbols[symbols[left].next];
    symbols[left] = {merge->result, symbols[left].previous, right.next};
    right.token = -1;
    if (right.next != end) symbols[right.next].previous = left;
    consider(symbols[left].previous);
    consider(left);
  }
  for (int i = 0; i != end; i = symbols[i].next) tokens.push_back(symbols[i].token);
}

}  // namespace medusa::llm
