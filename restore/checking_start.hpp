// The extra work of a checking start, in which `medusa capture` restores the archive that it has just made.
// It builds every graph, so that one which cannot be built fails the capture instead of a server, and it
// tells the command how each stage went.
#pragma once

#include "evidence/witness.hpp"
#include "restore/graphs/executable_graphs.hpp"
#include "restore/reporting/report.hpp"

namespace medusa {

class checking_start {
 public:
  checking_start(process_state& process, const std::string& journal_folder,
                 witness::exec_finder restored_graph);

  // Null if the command compares nothing.
  [[nodiscard]] witness* evidence() { return witness_ ? &*witness_ : nullptr; }

  // `noise` names the host values that the program has found to differ since the previous stage.
  void before_stage(std::vector<noisy_value> noise);
  // Inputs that differ do not make the stage miss here: the command decides what they mean.
  void note_changed_inputs(std::vector<std::uint64_t> changed) { changed_inputs_ = std::move(changed); }
  // Reports the stage that `report` lists last. `restored` and `graphs` are null unless it was restored.
  void after_stage(const start_report& report, std::uint64_t capture_id, const restored_stage* restored,
                   executable_graphs* graphs);
  void ready();

 private:
  process_state& process_;
  journal_writer journal_;
  std::optional<witness> witness_;
  std::vector<std::uint64_t> changed_inputs_;
  std::vector<noisy_value> noise_;
};

}  // namespace medusa
