#include "serialization/secrets.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace medusa {
namespace {

constexpr std::string_view digest_mark = "digest ";
constexpr std::size_t shortest_random_run = 20;

bool is_lower(char letter) { return letter >= 'a' && letter <= 'z'; }
bool is_upper(char letter) { return letter >= 'A' && letter <= 'Z'; }
bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

// Whether a setting with this name holds a secret: `--api-key` does, and `max_tokens` does not.
bool names_a_secret(std::string_view name) {
  std::string lower;
  for (const char letter : name) {
    if (is_lower(letter) || is_upper(letter)) lower += static_cast<char>(letter | 0x20);
  }
  constexpr std::array endings{"key", "keys", "keyid", "token", "pass", "pwd", "auth", "salt", "signature"};
  constexpr std::array parts{"secret", "passw", "passphrase", "credential", "authorization", "cookie"};
  return std::ranges::any_of(endings, [&](const char* one) { return lower.ends_with(one); }) ||
         std::ranges::any_of(parts, [&](const char* one) { return lower.find(one) != std::string::npos; });
}

// Whether the text gives a value to such a name, as a flag, a URL's query, JSON or an HTTP header would.
bool assigns_a_secret(std::string_view text) {
  for (std::size_t from = 0, sign = 0; (sign = text.find_first_of("=:", from)) != text.npos;
       from = sign + 1) {
    const std::string_view before = text.substr(from, sign - from);
    if (names_a_secret(before.substr(before.find_last_of(",&?/") + 1))) return true;
  }
  return false;
}

// Whether it has a password before a host, as in `user:password@host`, with or without a URL's scheme.
bool has_login(std::string_view text) {
  const std::size_t scheme = text.find("://");
  const std::size_t colon = text.find(':', scheme == text.npos ? 0 : scheme + 3);
  return colon != text.npos && text.find('@', colon) != text.npos;
}

// Generated keys have long runs of digits and letters of both cases. Names and digests do not.
bool has_random_run(std::string_view text) {
  const auto is_in_run = [](char letter) { return is_lower(letter) || is_upper(letter) || is_digit(letter); };
  for (const auto* first = text.begin(); first != text.end();) {
    const std::string_view run(first, std::find_if_not(first, text.end(), is_in_run));
    if (run.size() >= shortest_random_run && std::ranges::any_of(run, is_lower) &&
        std::ranges::any_of(run, is_upper) && std::ranges::any_of(run, is_digit))
      return true;
    first = std::find_if(run.end(), text.end(), is_in_run);
  }
  return false;
}

bool is_digest(std::string_view text) {
  return text.starts_with(digest_mark) &&
         text.find_first_not_of("0123456789abcdef", digest_mark.size()) == text.npos;
}

}  // namespace

config_record without_secrets(config_record config) {
  bool follows_secret_flag = false;
  for (auto& [key, value] : config.entries) {
    // A generated key may begin with a dash too, but is not that short.
    const bool is_flag = config.from_arguments && value.starts_with('-') &&
                         (!follows_secret_flag || value.starts_with("--") || value.size() <= 2);
    const bool is_secret = (follows_secret_flag && !is_flag) || names_a_secret(key) ||
                           assigns_a_secret(value) || has_login(value) || has_random_run(value);
    if (is_flag) follows_secret_flag = !is_secret && names_a_secret(value);
    // The hash is no cryptographic one, so only 32 bits are kept: too few to compute a key from.
    if (is_secret && !is_digest(value))
      value = std::string(digest_mark) + digest_of(value).hex().substr(0, 8);
  }
  return config;
}

std::vector<std::string> words_without_secrets(const std::vector<std::string>& command) {
  config_record config{.from_arguments = true};
  for (const std::string& word : command) config.entries.push_back({"", word});
  std::vector<std::string> words;
  for (config_entry& entry : without_secrets(std::move(config)).entries)
    words.push_back(std::move(entry.value));
  return words;
}

digest digest_of_command(const std::vector<std::string>& command) {
  digest all;
  for (const std::string& word : words_without_secrets(command)) all = chain(all, word);
  return all;
}

}  // namespace medusa
