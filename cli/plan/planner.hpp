// Makes the start plan from what a capture's starts show.
#pragma once

#include "cli/plan/cache_packing.hpp"
#include "cli/plan/file_watch.hpp"
#include "cli/plan/phases.hpp"

namespace medusa::cli {

class planner {
 public:
  // `folder` is the capture's private one. This makes the start cache in it, and sets its variable.
  planner(std::vector<std::string> command, const std::string& folder, warner warn);

  void add_start(files_used files, const start_times& times, const stories& processes, bool is_restored);

  // The variables that move the caches which the plan would carry.
  [[nodiscard]] std::set<std::string> cache_variables() const;
  // Fills the caches of a checking start, whose environment has these changes, as `medusa run` would.
  void fill_caches(const variable_map& changes) const;

  // When the capture began, in nanoseconds since 1970.
  [[nodiscard]] std::uint64_t began() const { return use_.began; }
  // The sources and the bytecode that any start opened.
  [[nodiscard]] const std::set<std::string>& python_files() const { return python_files_; }

  // Stores the plan and its files. Nothing else may be put into the archive afterwards.
  void store(chunk_sink& sink) const;

 private:
  [[nodiscard]] std::vector<cache_record> pack(chunk_sink& sink) const;
  [[nodiscard]] std::vector<read_file_record> files_to_read() const;

  std::vector<std::string> command_;
  std::string folder_;
  std::string start_cache_;
  warner warn_;
  cache_use use_;
  std::set<std::string> python_files_;
  files_used files_;  // of the last restored start, which reads what a pod will, or else of the last start
  std::optional<start_times> first_;
  std::optional<start_times> last_recorded_;
  std::optional<start_times> restored_;
};

// Describes a plan for people, in capture's summary and in `medusa inspect`.
[[nodiscard]] std::vector<std::string> plan_lines(const plan_record& plan, const machine_record& machine);

}  // namespace medusa::cli
