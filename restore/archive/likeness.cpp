#include "restore/archive/likeness.hpp"

#include <algorithm>
#include <numeric>

#include "runtime/driver/objects.hpp"
#include "serialization/secrets.hpp"
#include "serialization/start_plan.hpp"
#include "support/file.hpp"
#include "support/settings.hpp"
#include "support/sorting.hpp"

namespace medusa {
namespace {

bool ends_with_words(const word_list& words, const word_list& ending) {
  return ending.size() <= words.size() && std::equal(ending.rbegin(), ending.rend(), words.rbegin());
}

command_distance distance_from(const origin_record& origin, const start_request& request) {
  const word_list words = storable_words(request.command);
  if (!request.is_one_process) {
    return distance_between(outline_of(origin),
                            outline_of(words, engine_variables(), origin.needs_same_arguments));
  }
  // A launcher's words may come first in the archive's command, and an interpreter's in the process's.
  const auto outline = [&](auto first, auto last) {
    return outline_of({first, last}, {}, origin.needs_same_arguments);
  };
  const word_list captured = unpack_words(origin.command);
  const auto is_end_of = [&](const word_list& whole, const word_list& part) {
    for (auto first = whole.begin(); first != whole.end(); ++first) {
      if (outline(first, whole.end()) == outline(part.begin(), part.end())) return true;
    }
    return false;
  };
  return {is_end_of(captured, words) || is_end_of(words, captured) ? 0U : 1U};
}

// An archive with no origin has a digest of its command in its plan. The config of a program that set none
// holds that program's arguments.
bool shows_command(const archive& opened, const start_request& request) {
  const std::optional<plan_record> plan = get_plan(opened);
  if (plan && plan->command == digest_of_command(request.command)) return true;
  if (opened.index().ranks.empty()) return false;
  const std::vector<stage_entry>& stages = opened.index().ranks.front().stages;
  const auto saved = std::ranges::find_if(stages, is_saved);
  if (saved == stages.end()) return false;
  const config_record config = without_secrets(get_config(opened, get_stage(opened, saved->record).config));
  word_list arguments;
  for (const config_entry& entry : config.entries) arguments.push_back(entry.value);
  const word_list words = words_without_secrets(request.command);
  return config.from_arguments && ends_with_words(words, arguments) &&
         (!arguments.empty() || words.size() == 1);
}

// Distances are doubled, so that what is not known can rank between "the same" and any difference.
constexpr std::size_t unknown = 1;

unlikeness by_command(const known_origin& origin) {
  if (!origin.distance) return {unknown};
  // A program that needs the same arguments cannot restore with any others.
  const bool is_hopeless = origin.record.needs_same_arguments && *origin.distance != command_distance{};
  return {2 * (origin.distance->operands + (is_hopeless ? 1 : 0)), 2 * origin.distance->options};
}

void share_within_captures(std::vector<unlikeness>& ranks, const std::vector<listed_archive>& archives) {
  for (std::size_t i = 0; i < archives.size(); ++i) {
    for (std::size_t other = 0; other < archives.size(); ++other) {
      if (are_parts_of_one_capture(archives[i].index(), archives[other].index()))
        ranks[i] = std::min(ranks[i], ranks[other]);
    }
  }
}

// Looking at the software takes thousands of system calls, so it is done only to choose between the best
// captures for one kind of machine.
bool ties_for_the_best(std::size_t one, const std::vector<unlikeness>& ranks,
                       const std::vector<listed_archive>& archives) {
  bool has_rival = false;
  for (std::size_t other = 0; other < archives.size(); ++other) {
    if (other == one || archives[other].index().machine != archives[one].index().machine) continue;
    if (ranks[other] < ranks[one] && archives[other].ranks_lacking <= archives[one].ranks_lacking)
      return false;
    has_rival |= ranks[other] == ranks[one] &&
                 !are_parts_of_one_capture(archives[one].index(), archives[other].index());
  }
  return has_rival;
}

std::string mark_of(const listed_archive& one) {
  return digest_of(file_name(one.file->path())).hex().substr(0, 8) + ',';
}

}  // namespace

known_origin origin_for(const archive& opened, const start_request& request) {
  if (std::optional<origin_record> stored = get_origin(opened)) {
    const command_distance distance = distance_from(*stored, request);
    return {std::move(*stored), true, distance};
  }
  return {.distance = shows_command(opened, request) ? std::optional(command_distance{}) : std::nullopt};
}

std::vector<std::string> software_changes(const archive& opened, const known_origin& origin,
                                          installed_software& software) {
  if (origin.is_stored) return software.changes_since(origin.record);
  origin_record shown{.used = files_of_stages(opened)};
  // The stages give paths from their own program, which need not be the one that the command names.
  for (file_record& each : shown.used) each.path_from_program.clear();
  if (!shown.used.empty()) {
    shown.needed.push_back(shown.used.front());
    shown.used.erase(shown.used.begin());
  }
  return software.changes_since(shown);
}

std::vector<unlikeness> sort_by_likeness(std::vector<listed_archive>& archives,
                                         const start_request& request) {
  std::vector<unlikeness> ranks(archives.size());
  if (archives.size() < 2) return ranks;
  constexpr unlikeness damaged{SIZE_MAX};
  std::vector<known_origin> origins(archives.size());
  for (std::size_t i = 0; i < archives.size(); ++i) {
    try {
      origins[i] = origin_for(*archives[i].file, request);
      ranks[i] = by_command(origins[i]);
    } catch (const error&) {
      ranks[i] = damaged;
    }
  }
  share_within_captures(ranks, archives);

  installed_software software(request.program);
  const std::vector<unlikeness> by_commands = ranks;
  for (std::size_t i = 0; i < archives.size(); ++i) {
    if (!ties_for_the_best(i, by_commands, archives)) continue;
    try {
      ranks[i].software = 2 * software_changes(*archives[i].file, origins[i], software).size() +
                          (origins[i].is_stored ? 0 : unknown);
    } catch (const error&) {
      ranks[i] = damaged;
    }
  }
  share_within_captures(ranks, archives);

  std::vector<std::size_t> order(archives.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t i) { return std::pair(ranks[i], i); });
  std::vector<listed_archive> sorted;
  sorted.reserve(order.size());
  for (const std::size_t i : order) sorted.push_back(std::move(archives[i]));
  archives = std::move(sorted);
  std::ranges::sort(ranks);
  return ranks;
}

std::string order_text(const std::vector<listed_archive>& archives) {
  std::string text;
  for (const listed_archive& one : archives) text += mark_of(one);
  return text;
}

void sort_for_this_process(std::vector<listed_archive>& archives) {
  if (archives.size() < 2) return;
  const std::string order = settings::text(archive_order_variable);
  // The file in /proc/self is empty once the main thread has ended.
  if (order.empty())
    sort_by_likeness(archives, {unpack_words(read_whole_file("/proc/thread-self/cmdline")), "", true});
  sort_by_key(archives, [&](const listed_archive& one) {
    return std::pair(one.ranks_lacking != 0, order.find(mark_of(one)));
  });
}

}  // namespace medusa
