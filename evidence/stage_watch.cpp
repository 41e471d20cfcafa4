#include "evidence/stage_watch.hpp"

#include <algorithm>

#include "evidence/state.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

// Past these limits, restoring the effect would cost about as much as running the stage.
constexpr std::uint64_t most_copied_bytes = 64 << 20;
constexpr std::size_t most_runs = 10'000;

// Compares 4 bytes at a time, so that a neighbour which differs in every start is left alone. A pointer is
// taken whole, so that the stage can find it in what it saves.
std::vector<range> changed_runs(const std::string& before, const std::string& after, std::uint64_t address,
                                const memory_survey& survey) {
  std::string portable = after;
  survey.make_portable(portable, address);
  std::vector<range> runs;
  for (std::uint64_t offset = 0, size = 0; offset < after.size(); offset += size) {
    const bool is_pointer = (address + offset) % 8 == 0 && portable.compare(offset, 8, after, offset, 8) != 0;
    size = std::min<std::uint64_t>(is_pointer ? 8 : 4 - (address + offset) % 4, after.size() - offset);
    if (before.compare(offset, size, after, offset, size) == 0) continue;
    if (runs.empty() || runs.back().end() != address + offset) runs.push_back({address + offset, 0});
    runs.back().size += size;
  }
  return runs;
}

}  // namespace

std::string why_a_change_matters(const area_seen& area) {
  return fmt::format("it changes {}, which a restored start would lack. Make that change outside the stage{}",
                     area.description,
                     area.kind == area_kind::buffer
                         ? ", or, if nothing reads it, mark it as scratch or give capture answers"
                         : "");
}

stage_watch::stage_watch(process_state& process, global_catalog& globals,
                         const std::vector<area_seen>& watched)
    : process_(process), globals_(globals), at_begin_(process, globals), areas_(at_begin_.areas()) {
  process_.settle();
  add_digests(process_, at_begin_, areas_);
  memory_reader reader(process_.devices, total_bytes(watched));
  std::uint64_t budget = most_copied_bytes;
  for (const area_seen& area : watched) {
    const std::optional<located_span> found = at_begin_.locate(area.span);
    if (!found) continue;
    watched_block& block = watched_.emplace_back(watched_block{&area});
    if (area.span.size > budget) {
      block.digests = reader.digests(found->part);
    } else {
      budget -= area.span.size;
      block.bytes = reader.read(found->part);
    }
  }
}

std::vector<range> stage_watch::changed_in(const watched_block& block, const memory_part& part,
                                           const memory_survey& now, memory_reader& reader) const {
  if (block.digests.empty()) return changed_runs(block.bytes, reader.read(part), part.addresses.address, now);
  const std::vector<std::uint64_t> digests = reader.digests(part);
  std::vector<range> changed;
  for (std::size_t number = 0; number < digests.size(); ++number) {
    if (digests[number] != block.digests[number]) changed.push_back(block_of(part.addresses, number));
  }
  return changed;
}

std::string stage_watch::obstacle_to_repair(const watched_block& block, const holder& owner) const {
  // Another rank may be reading or writing shared memory at the moment when a restore would write it.
  const bool may_be_shared =
      owner.buffer != nullptr &&
      (owner.buffer->record.exported ||
       (owner.buffer->kind() == memory_kind::reservation && process_.declared.ranks.world_size > 1));
  // A restore must be able to find all that the stage could have read, to check that it is unchanged.
  const auto can_be_found = [&](const area_seen& area) {
    const holder& other = *at_begin_.locate(area.span).value().owner;
    return other.repeats() || other.global != nullptr;
  };
  if (!block.digests.empty()) return "the change is too large";
  if (may_be_shared) return "other ranks can reach that memory";
  if (!owner.repeats() && owner.global == nullptr) return "that memory is elsewhere in each start";
  const auto unfound = repaired_.empty() ? std::ranges::find_if_not(areas_, can_be_found) : areas_.end();
  if (unfound == areas_.end()) return "";
  return fmt::format("it may come from {}, which is elsewhere in each start", unfound->description);
}

std::vector<changed_words> stage_watch::repair(const range_set& ignored, bool others_may_launch) {
  if (watched_.empty()) return {};
  process_.settle();
  const memory_survey now(process_, globals_);
  memory_reader reader(process_.devices, total_bytes(areas_));
  std::vector<changed_words> all;
  for (const watched_block& block : watched_) {
    const std::optional<located_span> found = now.locate(block.area->span);
    if (!found) continue;
    const std::size_t earlier = all.size();
    const listed_global* global = found->owner->global;
    for (const range& run : changed_in(block, found->part, now, reader)) {
      for (const range& part : ignored.outside(run)) {
        repaired_addresses_.add(part);
        all.push_back({part, global != nullptr ? std::optional(*global) : std::nullopt});
      }
    }
    if (all.size() == earlier) continue;
    const std::string obstacle = others_may_launch        ? "another thread's kernels may have made it"
                                 : all.size() > most_runs ? "the change is too scattered"
                                                          : obstacle_to_repair(block, *found->owner);
    (obstacle.empty() ? repaired_ : lost_).insert(block.area->span);
    if (!obstacle.empty() && objection_.empty())
      objection_ =
          fmt::format("{}. Medusa cannot save the change: {}", why_a_change_matters(*block.area), obstacle);
  }
  if (!objection_.empty()) return {};
  return all;
}

stage_changes stage_watch::changes(const range_set& written_elsewhere) {
  stage_changes found{.repaired = {repaired_.begin(), repaired_.end()}, .lost = {lost_.begin(), lost_.end()}};
  std::set<memory_span> examined;
  for (const watched_block& block : watched_) examined.insert(block.area->span);
  for (const range& run : repaired_addresses_.all()) found.repaired_bytes += run.size;
  std::vector<area_seen> at_end = areas_;
  add_digests(process_, memory_survey(process_, globals_), at_end);
  for (std::size_t i = 0; i < areas_.size(); ++i) {
    area_seen& area = areas_[i];
    ignore_blocks(area, written_elsewhere);
    for (std::size_t block = 0; block < area.digests.size(); ++block) {
      // What the stage has marked as scratch is neither a change nor an input.
      if (at_end[i].digests.empty() || at_end[i].digests[block] == no_digest) area.digests[block] = no_digest;
      if (area.digests[block] == no_digest || area.digests[block] == at_end[i].digests[block]) continue;
      const memory_span changed = block_of(area.span, block);
      (any_overlaps(examined, changed) ? found.saved : found.lost).push_back(changed);
    }
  }
  return found;
}

std::vector<input_seen> stage_watch::inputs() const {
  std::vector<input_seen> inputs;
  for (std::size_t i = 0; !repaired_.empty() && i < areas_.size(); ++i) {
    const area_seen& area = areas_[i];
    if (area.digests.empty()) continue;
    const located_span found = at_begin_.locate(area.span).value();
    input_record input{found.part.addresses};
    if (const listed_global* global = found.owner->global)
      input = {{area.span.offset, area.span.size}, *global->record, global->variable.name, global->device};
    input.digests = area.digests;
    inputs.push_back({area.span, area.description, std::move(input)});
  }
  return inputs;
}

}  // namespace medusa
