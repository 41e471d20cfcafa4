#include "capture/stage_repair.hpp"

#include "evidence/inputs.hpp"

namespace medusa {
namespace {

// Returns the targets of the copies that still equal their sources. In the others, a kernel has changed the
// source or the target since the copy.
std::vector<range> intact_targets(process_state& process, const std::vector<logged_copy>& logged) {
  row_locator targets(process);
  row_locator sources(process);
  std::vector<row_copy> copies;
  for (const logged_copy& copy : logged) {
    if (process.memory.find(copy.from.address) && process.memory.find(copy.to))
      copies.push_back({targets(copy.target()), sources(copy.from)});
  }
  const std::vector<bool> are_equal = compare_rows(process.devices, copies);
  std::vector<range> intact;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (are_equal[i]) intact.push_back(copies[i].to.addresses);
  }
  return intact;
}

}  // namespace

void repair_stage(recording_context& context, stage_recorder& stage, stage_watch& watch,
                  const other_threads& threads) {
  stage.attempt([&] {
    context.process.settle();
    // A restore makes the stage's own copies and fills again, so those need no repair.
    range_set ignored = threads.written_by_bystanders();
    for (const range& written : stage.writes().written()) ignored.add(written);
    for (const range& target : intact_targets(context.process, stage.writes().copies())) ignored.add(target);
    for (const auto& [addresses, global] : watch.repair(ignored, threads.may_launch_kernels())) {
      if (global) context.seen.search_for_globals(global->module, global->device);
      stage.note_write({addresses.address, addresses.size});
    }
    if (!watch.objection().empty()) stage.must_run(watch.objection());
  });
}

std::vector<input_seen> inputs_of(process_state& process, recorded_stage& recorded,
                                  const stage_watch* watch) {
  try {
    std::vector<input_seen> inputs = inputs_at(process, recorded.copy_sources, true);
    // The stage's host code may itself write the pinned memory that it copies from.
    std::ranges::move(inputs_at(process, recorded.pinned_copy_sources, false), std::back_inserter(inputs));
    if (watch != nullptr) std::ranges::move(watch->inputs(), std::back_inserter(inputs));
    return inputs;
  } catch (const error& failure) {
    make_always_run(recorded.entry, failure.what());
    return {};
  }
}

}  // namespace medusa
