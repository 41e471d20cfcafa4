// The caches that a start plan carries, and where each is in a given environment.
//
// A cache belongs here only if its owner checks each entry against the code and settings that made it. Its
// files can then do no more harm than those of a volume that is mounted in every pod.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace medusa::cli {

using variable_map = std::map<std::string, std::string>;

struct known_cache {
  std::string name;
  std::string folder;    // empty if the environment gives it no place
  std::string variable;  // the one that moves it
  // An engine's plugin carries some caches itself. The plan then takes only the files that match this
  // pattern, which the engine reads before its plugins load. They do not depend on the GPU.
  std::string early_files;
  bool can_move = true;  // its files also serve in another folder than the one that they were made in
};

// `changes` stand in for this process's variables of the same names.
[[nodiscard]] std::vector<known_cache> known_caches(const variable_map& changes = {});

}  // namespace medusa::cli
