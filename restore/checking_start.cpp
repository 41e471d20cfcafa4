#include "restore/checking_start.hpp"

#include "support/text.hpp"

namespace medusa {
namespace {

stage_checked build_all(const stage_report& stage, const restored_stage* restored,
                        executable_graphs* graphs) {
  for (std::size_t i = 0; restored != nullptr && i < restored->record.graphs.size(); ++i) {
    const std::string& key = restored->record.graphs[i].key;
    try {
      static_cast<void>(graphs->graph(key));
    } catch (const std::exception&) {
      const miss failure = miss::from_current_exception();
      return {stage.name, code_of(outcome::miss), code_of(failure.why()),
              fmt::format("graph {} cannot be built: {}", in_quotes(key), failure.what())};
    }
  }
  return {stage.name, code_of(stage.result), stage.why ? code_of(*stage.why) : "", stage.message,
          stage.microseconds};
}

}  // namespace

checking_start::checking_start(process_state& process, const std::string& journal_folder,
                               witness::exec_finder restored_graph)
    : process_(process), journal_(journal_folder) {
  const evidence_plan plan = read_plan(journal_folder);
  if (plan.compares) witness_.emplace(process, journal_, journal_folder, plan, std::move(restored_graph));
}

void checking_start::before_stage(std::vector<noisy_value> noise) {
  noise_ = std::move(noise);
  changed_inputs_.clear();
  if (witness_) witness_->begin_stage();
}

void checking_start::after_stage(const start_report& report, std::uint64_t capture_id,
                                 const restored_stage* restored, executable_graphs* graphs) {
  const stage_report& stage = report.stages.back();
  if (report.stages.size() == 1) {
    journal_.append(process_began{report.rank, report.world_size, capture_id, report.machine,
                                  process_.memory.addresses()});
  }
  stage_checked checked = build_all(stage, restored, graphs);
  checked.changed_inputs = std::move(changed_inputs_);
  checked.noisy_values = std::move(noise_);
  journal_.append(std::move(checked));
  if (witness_) witness_->end_stage(restored != nullptr ? &restored->record : nullptr);
}

void checking_start::ready() {
  if (witness_) witness_->ready();
  journal_.append(became_ready{});
}

}  // namespace medusa
