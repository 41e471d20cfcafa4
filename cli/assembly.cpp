#include "cli/assembly.hpp"

#include <fcntl.h>

#include <algorithm>
#include <ctime>

#include "cli/output.hpp"
#include "cli/supervisor.hpp"
#include "serialization/archive_writer.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

void check_same_job(const process_began& first, const process_began& other) {
  if (first.machine != other.machine) {
    fail("an archive is for one kind of machine, and the command used both {} and {}",
         machine_text(first.machine), machine_text(other.machine));
  }
  if (first.addresses != other.addresses) fail("the command's processes have different address ranges");
  if (first.world_size != other.world_size) {
    fail("the command's processes have different world sizes, {} and {}. Capture each job by itself",
         std::min(first.world_size, other.world_size), std::max(first.world_size, other.world_size));
  }
}

// The replica may have been stopped earlier.
void check_replica(const process_story& kept, const process_story& replica) {
  for (std::size_t i = 0; i < replica.stages.size(); ++i) {
    const stage_entry& theirs = replica.stages[i];
    const auto require = [&](bool alike, const char* what) {
      if (alike) return;
      fail(
          "two processes are both rank {} of {}, and differ in their {} at stage {}. Give them ranks with "
          "medusa_set_ranks, or capture each by itself",
          kept.began->rank, kept.began->world_size, what, in_quotes(theirs.name));
    };
    require(i < kept.stages.size() && kept.stages[i].name == theirs.name &&
                is_saved(kept.stages[i]) == is_saved(theirs),
            "stages");
    const stage_entry& ours = kept.stages[i];
    if (!is_saved(ours)) continue;
    require(ours.graphs == theirs.graphs && ours.nodes == theirs.nodes, "graphs");
    require(get_stage(kept.journal, ours.record).config == get_stage(replica.journal, theirs.record).config,
            "config");
  }
}

// Of replicas of a job, the one that got furthest. Ranks of different ones would refuse each other's votes.
std::uint64_t choose_capture(const std::vector<const process_story*>& processes) {
  std::map<std::uint64_t, std::size_t> stages;
  for (const process_story* story : processes) stages[story->began->capture_id] += story->stages.size();
  return std::ranges::max_element(stages, {}, [](const auto& each) { return each.second; })->first;
}

// Only a checking start can tell which of the inputs that a stage may not even read are the same in each
// start.
chunk_id put_inputs(chunk_sink& chunks, const std::vector<input_seen>& inputs,
                    const evidence_record& evidence) {
  inputs_record record;
  for (const input_seen& one : inputs) {
    if (one.is_required || evidence.level != check_level::unchecked) record.inputs.push_back(one.input);
  }
  return record.inputs.empty() ? chunk_id{} : put_record(chunks, record);
}

}  // namespace

std::vector<const process_story*> choose_ranks(const stories& all) {
  std::vector<const process_story*> processes;
  for (const process_story& story : all) {
    if (!story.stages.empty()) processes.push_back(&story);
  }
  if (processes.empty()) fail("nothing was recorded: no stage ended before the command was ready or exited");

  const std::uint64_t capture_id = choose_capture(processes);
  std::map<std::uint32_t, const process_story*> kept;
  for (const process_story* story : processes) {
    check_same_job(*processes.front()->began, *story->began);
    if (story->began->capture_id != capture_id) continue;
    const process_story*& best = kept[story->began->rank];
    if (best == nullptr || story->stages.size() > best->stages.size()) best = story;
  }
  for (const process_story* story : processes) {
    const auto peer = kept.find(story->began->rank);
    if (peer == kept.end()) fail("the command's ranks belong to different jobs. Capture each job by itself");
    if (peer->second != story) check_replica(*peer->second, *story);
  }
  std::vector<const process_story*> ranks;
  ranks.reserve(kept.size());
  for (const auto& [rank, story] : kept) ranks.push_back(story);
  return ranks;
}

index_record assemble(const std::vector<const process_story*>& ranks, const std::string& path,
                      const evidence_record& evidence, const planner* whole_start,
                      const origin_record* origin) {
  const file out(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
  archive_writer writer(out);
  if (origin != nullptr) put_origin(writer, *origin);
  const process_began first = ranks.empty() ? process_began() : *ranks.front()->began;
  index_record index{MEDUSA_VERSION, static_cast<std::uint64_t>(std::time(nullptr)), first.machine,
                     first.addresses};
  index.evidence = evidence;
  progress clock;
  for (const process_story* story : ranks) {
    const process_began& began = *story->began;
    index.ranks.push_back({began.rank, began.world_size, began.capture_id,
                           put_record(writer, layout_record{story->placements}), story->stages});
    for (std::size_t number = 0; number < story->stages.size(); ++number) {
      stage_entry& stage = index.ranks.back().stages[number];
      if (!is_saved(stage)) continue;
      writer.copy_stage(story->journal, stage.record);
      stage.inputs = put_inputs(writer, story->inputs[number], evidence);
      if (clock.is_due()) log_line(fmt::format("writing the archive: {} so far", size_text(out.size())));
      stop_if_asked();
    }
  }
  if (whole_start != nullptr) whole_start->store(writer);
  writer.finish(index);
  return index;
}

}  // namespace medusa::cli
