// One start of COMMAND under the library.
#pragma once

#include <set>
#include <string>

#include "cli/commands.hpp"
#include "cli/plan/planner.hpp"
#include "cli/story.hpp"

namespace medusa::cli {

class other_hosts;

struct finished_start {
  stories processes;
  // The processes that instantiated graphs and made no Medusa call. Their journals are read only if no
  // process began a stage.
  stories unstaged;
  std::string probe_output;
  double seconds = 0;  // until the command was ready
};

// The command failed after one of its processes had begun to replay graphs.
class failed_in_replays : public error {
 public:
  using error::error;
};

// For use under supervise().
class starter {
 public:
  // Sets up this process's environment. `folder` is private, and holds the journals. Starts keep in step with
  // `hosts`, unless that is null.
  starter(const options& chosen, std::string folder, other_hosts* hosts = nullptr);

  // Says what the next start is for. `further` is how many more are planned after that one.
  void announce(const std::string& purpose, std::uint32_t further);
  // Both throw if the command or the probe fails, and leave none of their processes running.
  [[nodiscard]] finished_start record(evidence_plan plan);
  // Each of `cache_variables` names a private folder in this start, which holds only what the start plan
  // puts there. With no `archive`, the start plan is all that is restored.
  [[nodiscard]] finished_start check(const std::string& archive, evidence_plan plan,
                                     const std::set<std::string>& cache_variables = {});
  [[nodiscard]] std::uint32_t starts() const { return starts_; }
  [[nodiscard]] const planner& whole_start() const { return planner_; }

  // Says nothing if it has said this before.
  void warn(const std::string& message);

 private:
  class start;

  const options& chosen_;
  std::string folder_;
  other_hosts* hosts_;
  off_t input_position_;
  std::uint32_t starts_ = 0;
  std::uint32_t planned_starts_ = 0;
  std::set<std::string> warned_;
  planner planner_;
};

}  // namespace medusa::cli
