#include "serialization/archive_folder.hpp"

#include <algorithm>
#include <filesystem>
#include <set>

namespace medusa {
namespace {

void examine_capture(listed_archive& one, const std::vector<listed_archive>& all) {
  const index_record& index = one.index();
  const auto is_named = [&](const std::string& name) {
    return ('/' + one.file->path()).ends_with('/' + name);
  };
  // Earlier releases named every archive after its machine alone.
  one.has_given_name = is_named(archive_name_for(index)) || is_named(archive_name_for(index.machine));
  one.captured = index.created;
  if (holds_all_ranks(index)) return;
  std::set<std::uint32_t> held;
  for (const listed_archive& other : all) {
    if (!are_parts_of_one_capture(index, other.index())) continue;
    one.captured = std::max(one.captured, other.index().created);
    for (const rank_record& rank : other.index().ranks) held.insert(rank.rank);
  }
  one.ranks_lacking = index.ranks.front().world_size - held.size();
}

auto merit_of(const listed_archive& one) {
  const index_record& index = one.index();
  return std::tuple(one.ranks_lacking == 0, one.has_given_name, one.captured,
                    holds_all_ranks(index) ? 0 : index.ranks.front().capture_id);
}

}  // namespace

std::string archive_name_for(const index_record& index) {
  std::string name = archive_name_for(index.machine);
  if (holds_all_ranks(index)) return name;
  const rank_record& first = index.ranks.front();
  return name.insert(name.rfind('.'), fmt::format("-{:016x}-rank-{}", first.capture_id, first.rank));
}

bool holds_all_ranks(const index_record& index) {
  return index.ranks.empty() || index.ranks.size() >= index.ranks.front().world_size;
}

bool holds_rank(const index_record& index, std::uint32_t rank, std::uint32_t world_size) {
  return std::ranges::any_of(
      index.ranks, [&](const rank_record& one) { return one.rank == rank && one.world_size == world_size; });
}

bool are_parts_of_one_capture(const index_record& first, const index_record& second) {
  return !holds_all_ranks(first) && !holds_all_ranks(second) &&
         first.ranks.front().capture_id == second.ranks.front().capture_id &&
         first.ranks.front().world_size == second.ranks.front().world_size;
}

std::vector<listed_archive> list_archives(const std::vector<std::string>& paths,
                                          const std::function<void(const std::string&)>& on_failure) {
  std::vector<listed_archive> all;
  for (const std::string& path : paths) {
    try {
      all.push_back({std::make_unique<archive>(path)});
    } catch (const error&) {
      if (on_failure) on_failure(path);
    }
  }
  for (listed_archive& one : all) examine_capture(one, all);
  std::ranges::sort(all, [](const listed_archive& first, const listed_archive& second) {
    if (merit_of(first) != merit_of(second)) return merit_of(first) > merit_of(second);
    return first.file->path() < second.file->path();
  });
  return all;
}

std::vector<listed_archive> readable_archives(const std::string& path) {
  try {
    std::error_code ignored;
    return list_archives(std::filesystem::is_directory(path, ignored) ? archives_in(path)
                                                                      : std::vector{path});
  } catch (const error&) {
    return {};
  }
}

}  // namespace medusa
