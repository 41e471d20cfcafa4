// A command line as an archive stores it, and how two of them are compared.
#pragma once

#include <string>
#include <vector>

namespace medusa {

using word_list = std::vector<std::string>;

// Returns the command's words with a short digest in place of each secret. The script of `sh -c` is split
// into its own words, with this process's variables filled in.
[[nodiscard]] word_list storable_words(const word_list& command);
// Returns NAME=VALUE for each of this process's variables that configure an engine or PyTorch, sorted. Those
// that only name a place, such as a port or a folder, are left out.
[[nodiscard]] word_list engine_variables();
// Returns a stored word for people, with stars in place of a secret's digest.
[[nodiscard]] std::string shown_word(const std::string& word);

// What a command asks for, without the options that shape no result: ports, hosts, node ranks, API keys and
// served names.
struct command_outline {
  word_list operands;  // the program's name, the model, and other words that belong to no option
  word_list options;   // each with its values, sorted by name, and variables too
  bool operator==(const command_outline&) const = default;
};

// With `keeps_all`, no option is left out and their order counts.
[[nodiscard]] command_outline outline_of(const word_list& words, const word_list& variables, bool keeps_all);

// How many operands and options two commands do not share. Operands count first, since they name the model.
struct command_distance {
  std::size_t operands = 0;
  std::size_t options = 0;
  auto operator<=>(const command_distance&) const = default;
};

[[nodiscard]] command_distance distance_between(const command_outline& first, const command_outline& second);
// Says how `now` differs from `captured`, which it must not equal.
[[nodiscard]] std::string difference_text(const command_outline& captured, const command_outline& now);

// Whether the words, or a launcher's variables, show that the command is one host's part of a larger job.
[[nodiscard]] bool is_one_of_several_hosts(const word_list& words);

}  // namespace medusa
