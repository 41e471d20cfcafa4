// The second start of `medusa capture`. It builds every graph, so that one which cannot be built shows
// offline, and tells the command how each stage went.
#pragma once

#include "restore/graph_library.hpp"
#include "restore/report.hpp"
#include "runtime/audit.hpp"

namespace medusa {

class trial_start {
 public:
  trial_start(process_state& process, const std::string& journal_folder)
      : process_(process), journal_(journal_folder), audit_(process, journal_) {}

  void before_stage() { memory_at_begin_ = process_.memory.snapshot(); }
  void note_modules(std::vector<module_pointer> modules) { modules_ = std::move(modules); }
  // For the report's last stage. `restored` and `graphs` are null unless it was restored.
  void after_stage(const start_report& report, std::uint64_t capture_id, const restored_stage* restored,
                   graph_library* graphs);
  void ready();

 private:
  void audit(const std::string& when, const std::function<void()>& work);

  process_state& process_;
  journal_writer journal_;
  contents_audit audit_;
  std::shared_ptr<const memory_snapshot> memory_at_begin_;
  std::vector<module_pointer> modules_;
};

}  // namespace medusa
