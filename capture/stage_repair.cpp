#include "capture/stage_repair.hpp"

#include "evidence/inputs.hpp"

namespace medusa {
namespace {

// If not, a kernel has changed the source or the target since the copy.
bool still_matches(process_state& process, const logged_copy& copy) {
  memory_reader reader(process.devices);
  const auto digests_at = [&](std::uint64_t address) {
    return reader.digests({{address, copy.from.size}, process.device_of(address)});
  };
  return process.memory.find(copy.from.address) && process.memory.find(copy.to) &&
         digests_at(copy.from.address) == digests_at(copy.to);
}

}  // namespace

void repair_stage(recording_context& context, stage_recorder& stage, stage_watch& watch,
                  const other_threads& threads) {
  stage.attempt([&] {
    context.process.settle();
    // A restore makes the stage's own copies and fills again, so those need no repair.
    range_set ignored = threads.written_by_bystanders();
    for (const range& written : stage.writes().written()) ignored.add(written);
    for (const logged_copy& copy : stage.writes().copies()) {
      if (still_matches(context.process, copy)) ignored.add({copy.to, copy.from.size});
    }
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
    recorded.entry.always_runs = failure.what();
    recorded.entry.record = {};
    recorded.was_saveable = true;
    return {};
  }
}

}  // namespace medusa
