// How a miss is put to the user: its cause in the program's own terms, and its remedy.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "restore/reporting/miss.hpp"

namespace medusa {

// Returns one or two sentences on what the user can do about a miss.
[[nodiscard]] const char* remedy_for(reason why);

struct config_change {
  std::string key;
  std::optional<std::string> was;  // nothing if the capture had no such key
  std::optional<std::string> now;
};

// The library knows config only as keys and texts. The Python package knows which flag or package is behind
// each, and so supplies a function that rewords the cause. It gets a JSON object with the "reason", the
// "cause" and the "config" changes, each as [key, was, now]. It returns null to keep the library's words.
using rewording_function = const char* (*)(const char* facts);
void set_rewording(rewording_function reword);

// Returns the miss with the cause that the function gives, if there is one.
[[nodiscard]] miss reworded(const miss& failure, const std::vector<config_change>& changes = {});

}  // namespace medusa
