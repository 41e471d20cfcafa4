#include "serialization/command_words.hpp"

#include <fmt/format.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <optional>

#include "serialization/secrets.hpp"
#include "support/settings.hpp"
#include "support/sorting.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

constexpr std::string_view digest_mark = "digest ";
constexpr std::size_t digest_digits = 8;
constexpr const char* blanks = " \t\r\n";
constexpr const char* capitals = "ABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";
constexpr const char* name_letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";

bool matches(const std::string& text, std::initializer_list<const char*> patterns) {
  return std::ranges::any_of(patterns, [&](const char* one) { return fnmatch(one, text.c_str(), 0) == 0; });
}

std::string last_part(std::string path) {
  path.erase(path.find_last_not_of('/') + 1);
  return path.substr(path.rfind('/') + 1);
}

bool is_number(const std::string& word) { return word.find_first_not_of("-0123456789.,") == word.npos; }
bool is_option(const std::string& word) { return word.starts_with('-') && !is_number(word); }

bool sets_a_variable(const std::string& word) {
  const std::size_t end = word.find_first_not_of(capitals);
  return end != 0 && end != word.npos && word[end] == '=';
}

// Engines take `--node_rank` for `--node-rank`.
std::string option_name(const std::string& word) {
  std::string name = word.substr(0, word.find_first_of("= "));
  if (is_option(name)) std::ranges::replace(name, '_', '-');
  return name;
}

// ---- Secrets

std::string hidden(const std::string& secret) {
  return std::string(digest_mark) + digest_of(secret).hex().substr(0, digest_digits);
}

bool is_secret_setting(const std::string& name, const std::string& value) {
  return without_secrets({.entries = {{name, value}}}).entries.front().value != value;
}

// Returns, for each word, whether it looks like a secret where it stands.
std::vector<bool> find_secrets(const word_list& words) {
  const word_list without = words_without_secrets(words);
  std::vector<bool> found;
  for (std::size_t i = 0; i < words.size(); ++i) {
    // In a script's `password: value` or `password = value`, the name and the value are words of their own.
    const bool is_value = (i >= 1 && found[i - 1] && matches(words[i - 1], {"*[:=]"})) ||
                          (i >= 2 && words[i - 1] == "=" && is_secret_setting(words[i - 2], "a"));
    found.push_back(is_value || without[i] != words[i]);
  }
  return found;
}

word_list secrets_in_environment() {
  constexpr std::size_t shortest = 8;  // a shorter value would turn up in words by chance
  word_list secrets;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string whole = *entry;
    const std::size_t sign = whole.find('=');
    const std::string value = whole.substr(sign + 1);
    if (value.size() >= shortest && !value.starts_with('/') &&
        is_secret_setting(whole.substr(0, sign), value))
      secrets.push_back(value);
  }
  return secrets;
}

// ---- Scripts

// Returns the value of the $NAME or ${NAME} at `position`, and moves that to its last character. Returns
// nothing if the variable is not set. A default, as in ${NAME:-1}, is dropped if it is not used. In any other
// form the value takes the place of the name, so that the words still differ when the values do.
std::optional<std::string> take_variable(const std::string& script, std::size_t& position) {
  const bool has_braces = script[position + 1] == '{';
  const std::size_t first = position + (has_braces ? 2 : 1);
  const std::size_t end = std::min(script.find_first_not_of(name_letters, first), script.size());
  const std::string name = script.substr(first, end - first);
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || is_secret_setting(name, "a")) return std::nullopt;
  position = end - 1;
  if (!has_braces) return value;
  const std::size_t last = script.find_first_of("{}", end);
  const std::string rest = script.substr(end, last - end);
  const bool is_value =
      rest.empty() || matches(rest, {"[-=?]*"}) || (*value != 0 && matches(rest, {":[-=?]*"}));
  if (last == script.npos || script[last] == '{' || !is_value) return std::string("${") + value;
  position = last;
  return value;
}

// Follows a shell's quotes and plain variables. All else that a shell would interpret stays as text.
word_list split_script(const std::string& script, bool fills_variables) {
  word_list words(1);
  char quote = 0;
  const auto add = [&](char letter) {
    if (quote != 0 || std::string_view(blanks).find(letter) == std::string_view::npos) {
      words.back() += letter;
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  };
  for (std::size_t i = 0; i < script.size(); ++i) {
    const char letter = script[i];
    if (letter == '\\' && quote != '\'' && i + 1 < script.size()) {
      if (script[++i] != '\n') words.back() += script[i];
    } else if (quote == 0 ? letter == '"' || letter == '\'' : letter == quote) {
      quote = quote == 0 ? letter : '\0';
    } else if (letter == '$' && quote != '\'' && fills_variables) {
      std::ranges::for_each(take_variable(script, i).value_or("$"), add);
    } else {
      add(letter);
    }
  }
  if (words.back().empty()) words.pop_back();
  return words;
}

word_list with_scripts_split(const word_list& command) {
  word_list words;
  bool has_shell = false;
  for (const std::string& word : command) {
    if (has_shell && matches(words.back(), {"-c", "-[a-z]*c"})) {
      std::ranges::move(split_script(word, true), std::back_inserter(words));
      has_shell = false;
    } else {
      words.push_back(word);
      has_shell |= matches(last_part(word), {"sh", "bash", "dash", "ash", "zsh"});
    }
  }
  return words;
}

// ---- Outlines

bool shapes_no_result(const std::string& name) {
  if (!is_option(name)) {
    return matches(name, {"PORT", "*_PORT", "HOST", "*_HOST", "*_IP", "*_ADDR", "RANK", "NODE_RANK",
                          "*_DP_RANK*", "*API_KEY", "HF_TOKEN", "CUDA_VISIBLE_DEVICES"});
  }
  return matches(name, {"--port", "--*-port", "--host", "--*-host", "--hostname", "--uds", "--address"}) ||
         matches(name, {"--*-address", "--*-addr", "--rdzv-endpoint", "--rdzv-id", "--base-gpu-id"}) ||
         matches(name, {"--node-rank", "--data-parallel*-rank", "--served-model-name"}) ||
         matches(name, {"--*api-key", "--hf-token", "--ssl-*"});
}

// Whether `word` is the next value of an option that has `count` values so far. An option's syntax is not
// known, so most are taken to have one value, or a list of numbers.
bool is_value_of(const std::string& name, std::size_t count, const std::string& word) {
  if (is_option(word) || name == "--headless") return false;
  return count == 0 || is_number(word) || matches(name, {"--served-model-name", "--api-key"});
}

// Returns the words that are in `first` more often than in `second`.
word_list only_in(word_list first, const word_list& second) {
  for (const std::string& word : second) {
    if (const auto found = std::ranges::find(first, word); found != first.end()) first.erase(found);
  }
  return first;
}

std::size_t count_unshared(const word_list& first, const word_list& second) {
  return only_in(first, second).size() + only_in(second, first).size();
}

// A model that has moved to another folder keeps the last part of its path. A number names no model,
// so it counts only once.
word_list with_last_parts(const word_list& operands) {
  word_list all = operands;
  for (const std::string& operand : operands) {
    if (!is_number(operand)) all.push_back(last_part(operand));
  }
  return all;
}

std::string words_text(word_list words) {
  std::ranges::transform(words, words.begin(), shown_word);
  return in_quotes(fmt::format("{}", fmt::join(words, " ")));
}

}  // namespace

word_list storable_words(const word_list& command) {
  word_list words = with_scripts_split(command);
  const std::vector<bool> is_secret = find_secrets(words);
  const word_list known = secrets_in_environment();
  for (std::size_t i = 0; i < words.size(); ++i) {
    std::string& word = words[i];
    const auto is_inside = [&](const std::string& secret) { return word.find(secret) != word.npos; };
    if (!is_secret[i] && std::ranges::none_of(known, is_inside) &&
        std::ranges::count(find_secrets(split_script(word, false)), true) == 0)
      continue;
    // The name in --name=secret or NAME=secret stays, unless the word may be an earlier option's value.
    const std::string name = word.substr(0, word.find('='));
    const bool has_name =
        name != word && name.find_first_of(blanks) == name.npos && !is_secret_setting("", name) &&
        (name.starts_with("--") ||
         (sets_a_variable(word) && i != 0 && !is_option(words[i - 1]) && !is_secret[i - 1]));
    word = has_name ? fmt::format("{}={}", name, hidden(word)) : hidden(word);
  }
  return words;
}

word_list engine_variables() {
  word_list variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string whole = *entry;
    const std::string name = whole.substr(0, whole.find('='));
    // Kubernetes adds names with _PORT and _HOST for each Service, such as one called vllm.
    if (!matches(name, {"VLLM_*", "SGLANG_*", "SGL_*", "PYTORCH_*", "CUBLAS*", "TORCHINDUCTOR_*", "TRITON_*",
                        "FLASHINFER_*"}) ||
        shapes_no_result(name) ||
        matches(name, {"*_PORT_*", "*_PATH", "*_DIR", "*_ROOT", "*_HOME", "*_BASE", "*_URL", "*_TIMEOUT*",
                       "*_CACHE", "*_LOG_*", "*LOGGING*", "*USAGE*", "*_ID", "*_NAME", "*_BUILD_*", "*_TAG"}))
      continue;
    const bool is_secret = is_secret_setting(name, settings::text(name.c_str()));
    variables.push_back(is_secret ? name + '=' + hidden(whole) : whole);
  }
  std::ranges::sort(variables);
  return variables;
}

std::string shown_word(const std::string& word) {
  const std::size_t mark = word.find(digest_mark);
  if (mark == word.npos) return word;
  const std::size_t end = std::min(mark + digest_mark.size() + digest_digits, word.size());
  return word.substr(0, mark) + "***" + shown_word(word.substr(end));
}

command_outline outline_of(const word_list& words, const word_list& variables, bool keeps_all) {
  command_outline outline{.options = variables};
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (!is_option(words[i]) && !sets_a_variable(words[i])) {
      outline.operands.push_back(i == 0 ? last_part(words[i]) : words[i]);
      continue;
    }
    const std::string name = option_name(words[i]);
    const std::size_t sign = words[i].find('=');
    word_list values;
    if (sign != std::string::npos) values.push_back(words[i].substr(sign + 1));
    while (sign == std::string::npos && i + 1 < words.size() &&
           is_value_of(name, values.size(), words[i + 1]))
      values.push_back(words[++i]);
    if (matches(name, {"--model", "--model-path"})) {
      std::ranges::move(values, std::back_inserter(outline.operands));
    } else if (keeps_all || (values.empty() ? name != "--headless" : !shapes_no_result(name))) {
      const char* joint = values.empty() ? "" : is_option(name) ? " " : "=";
      outline.options.push_back(fmt::format("{}{}{}", name, joint, fmt::join(values, " ")));
    }
  }
  if (!keeps_all) sort_by_key(outline.options, option_name);
  return outline;
}

command_distance distance_between(const command_outline& first, const command_outline& second) {
  const command_distance distance{
      count_unshared(with_last_parts(first.operands), with_last_parts(second.operands)),
      count_unshared(first.options, second.options)};
  return distance == command_distance{} && first != second ? command_distance{0, 1} : distance;
}

std::string difference_text(const command_outline& captured, const command_outline& now) {
  word_list lost = only_in(captured.operands, now.operands);
  word_list added = only_in(now.operands, captured.operands);
  std::ranges::move(only_in(captured.options, now.options), std::back_inserter(lost));
  std::ranges::move(only_in(now.options, captured.options), std::back_inserter(added));
  if (lost.empty() && added.empty()) return "it was captured with the arguments in another order";
  if (lost.empty()) return "it was captured without " + words_text(added);
  if (added.empty())
    return fmt::format("it was captured with {}, which this command lacks", words_text(lost));
  return fmt::format("it was captured with {}, and this command has {}", words_text(lost), words_text(added));
}

bool is_one_of_several_hosts(const word_list& words) {
  const command_outline outline = outline_of(words, {}, true);
  if (std::ranges::count(outline.options, "--nnodes 1") != 0) return false;
  const auto joins_hosts = [](const std::string& option) {
    return matches(option_name(option), {"--nnodes", "--node-rank", "--headless", "--dist-init-addr",
                                         "--data-parallel-address", "--data-parallel*-rank"});
  };
  const auto counts_several = [](const char* name) {
    return std::strtoul(settings::text(name).c_str(), nullptr, 10) > 1;
  };
  const auto sizes = {
      "WORLD_SIZE",           "NNODES",  "PET_NNODES", "LWS_GROUP_SIZE", "SLURM_STEP_NUM_NODES",
      "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"};
  return std::ranges::any_of(outline.options, joins_hosts) || std::ranges::any_of(sizes, counts_several) ||
         std::ranges::count(words, "ray", last_part) != 0;
}

}  // namespace medusa
