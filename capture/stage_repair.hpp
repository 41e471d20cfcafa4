// Makes a stage save what its kernels changed in earlier memory, once a comparison has shown that it matters.
#pragma once

#include "capture/other_threads.hpp"
#include "capture/stage_recorder.hpp"
#include "evidence/stage_watch.hpp"

namespace medusa {

// Call when the stage's work is done. If the change cannot be saved, the stage will always run.
void repair_stage(recording_context& context, stage_recorder& stage, stage_watch& watch,
                  const other_threads& threads);

// Returns a saved stage's inputs: the memory that it may have read to compute the bytes that it saves.
// `watch` may be null. If that memory cannot be read, the stage is made to run.
[[nodiscard]] std::vector<input_seen> inputs_of(process_state& process, recorded_stage& recorded,
                                                const stage_watch* watch);

}  // namespace medusa
