// Removes from a message what could identify the user or the machine.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace medusa::cli {

class redactor {
 public:
  // Notes this process's host name, user name, folders and variables as they are now.
  redactor();

  // Replaces those with words such as <host>, and any other path with <path>. A variable's value of one or
  // two characters cannot be told from a number or a word, so it is replaced only where it stands in quotes.
  [[nodiscard]] std::string operator()(std::string text) const;

 private:
  void add_variable(const std::string& value);

  std::vector<std::pair<std::string, const char*>> replacements_;  // the longest first
  bool hides_addresses_;
};

}  // namespace medusa::cli
