// One start of COMMAND under the library, and what its processes tell of it.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "cli/commands.hpp"
#include "serialization/journal_reader.hpp"

namespace medusa::cli {

// A process's journal, up to the moment that it became ready. What it does after that races with being
// stopped.
struct process_story {
  explicit process_story(const std::string& path);

  journal_reader journal;
  long process_id = 0;
  std::optional<process_began> began;
  std::vector<stage_entry> stages;
  std::vector<placement> placements;
  std::vector<stage_checked> checked;
  std::map<std::string, contents_seen> contents;  // by subject
  bool ready = false;
};

using stories = std::vector<process_story>;

// For use under supervise().
class starter {
 public:
  // Sets up this process's environment. `folder` is private, and holds the journals.
  starter(const options& chosen, std::string folder);

  // Both throw if the command fails, and leave none of its processes running.
  [[nodiscard]] stories record();
  [[nodiscard]] stories check(const std::string& archive);
  // Of the last start's processes that instantiated graphs and made no Medusa call. Their journals are read
  // only if no process began a stage.
  [[nodiscard]] stories take_unstaged() { return std::move(unstaged_); }

  // Says nothing if it has said this before.
  void warn(const std::string& message);

 private:
  class start;

  const options& chosen_;
  std::string folder_;
  off_t input_position_;
  std::set<std::string> warned_;
  stories unstaged_;
};

}  // namespace medusa::cli
