#include "capture/verified_archive.hpp"

#include <algorithm>

#include "serialization/archive.hpp"

namespace medusa {
namespace {

std::optional<std::string> condition_in(const archive& file, const rank_record& rank, std::uint32_t number,
                                        const std::string& key) {
  if (number >= rank.stages.size()) return std::nullopt;
  for (const stage_entry* stage : {&rank.stages[number], &rank.stages.back()}) {
    if (!is_saved(*stage)) continue;
    const std::vector<value_record> values = get_stage(file, stage->record).values;
    const auto found = std::ranges::find(values, key, &value_record::key);
    if (found != values.end()) return get_blob(file, found->bytes);
  }
  return std::nullopt;
}

// Calls `read` with the archive for this machine and rank, if there is one.
template <class Read>
void with_archive(const evidence_plan& plan, process_state& process, Read read) {
  if (plan.verified_archives.empty() || (!process.devices.current() && !process.devices.has_context(0)))
    return;
  for (const archive_path& one : plan.verified_archives) {
    const archive file(one.path);
    const std::vector<rank_record>& ranks = file.index().ranks;
    const auto rank = std::ranges::find(ranks, process.declared.ranks.rank, &rank_record::rank);
    if (file.index().machine == process.machine() && rank != ranks.end()) {
      read(file, *rank);
      return;
    }
  }
}

}  // namespace

std::optional<std::string> verified_condition(const evidence_plan& plan, process_state& process,
                                              std::uint32_t number, const std::string& key) {
  std::optional<std::string> found;
  with_archive(plan, process, [&](const archive& file, const rank_record& rank) {
    found = condition_in(file, rank, number, key);
  });
  return found;
}

bool is_verified_noise(const evidence_plan& plan, process_state& process, const std::string& name) {
  bool is_noise = false;
  with_archive(plan, process, [&](const archive& file, const rank_record&) {
    is_noise = std::ranges::count(file.index().evidence.noisy_values, noisy_value{name}) != 0;
  });
  return is_noise;
}

}  // namespace medusa
