#include "restore/trial.hpp"

#include "support/text.hpp"

namespace medusa {
namespace {

stage_checked build_all(const stage_report& stage, const restored_stage* restored, graph_library* graphs) {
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

void trial_start::audit(const std::string& when, const std::function<void()>& work) {
  try {
    work();
  } catch (const error& failure) {
    journal_.append(
        warning_given{fmt::format("{}, earlier buffers could not be checked: {}", when, failure.what())});
  }
}

void trial_start::after_stage(const start_report& report, std::uint64_t capture_id,
                              const restored_stage* restored, graph_library* graphs) {
  const stage_report& stage = report.stages.back();
  if (report.stages.size() == 1) {
    journal_.append(process_began{report.rank, report.world_size, capture_id, report.machine,
                                  process_.memory.addresses()});
  }
  journal_.append(build_all(stage, restored, graphs));
  if (restored == nullptr) return;
  audit("in stage " + in_quotes(stage.name), [&] {
    for (const kernel_record& kernel : restored->record.kernels)
      audit_.watch_globals(modules_.at(kernel.module), kernel.device);
    for (const global_record& global : restored->record.globals)
      audit_.watch_globals(modules_.at(global.module), global.device);
    audit_.after_stage(stage.name, report.stages.size() - 1, *memory_at_begin_);
  });
}

void trial_start::ready() {
  audit("at ready", [&] { audit_.at_ready(); });
  journal_.append(became_ready{});
}

}  // namespace medusa
