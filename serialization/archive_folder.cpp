#include "serialization/archive_folder.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <set>

namespace medusa {
namespace {

constexpr const char* any_tag = "[0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f]";

void examine_capture(listed_archive& one, const std::vector<listed_archive>& all) {
  const index_record& index = one.index();
  const std::string name = std::filesystem::path(one.file->path()).filename();
  // Earlier releases named every archive after its machine alone.
  one.has_given_name = fnmatch(archive_name_for(index, any_tag).c_str(), name.c_str(), 0) == 0 ||
                       name == archive_name_for(index.machine);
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

std::string archive_name_for(const index_record& index, const std::string& tag) {
  std::string name = archive_name_for(index.machine);
  if (holds_all_ranks(index)) return name.insert(name.rfind('.'), '-' + tag);
  const rank_record& first = index.ranks.front();
  return name.insert(name.rfind('.'), fmt::format("-{:016x}-rank-{}", first.capture_id, first.rank));
}

bool is_named_for(const std::string& path, const machine_record& machine) {
  const std::string name = archive_name_for(machine);
  return path.substr(path.rfind('/') + 1).starts_with(name.substr(0, name.rfind('.')));
}

void require_no_url(const std::string& path) {
  const std::size_t end = path.find("://");
  const auto is_in_scheme = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '+' || letter == '-' || letter == '.';
  };
  if (end == std::string::npos || end == 0 || !std::ranges::all_of(path.substr(0, end), is_in_scheme)) return;
  // The rest of a URL may hold a password or a signature, so only the scheme is repeated.
  const std::string scheme = path.substr(0, end);
  fail("the archive is given as a URL ({}://...), and Medusa reads and writes only files. {}", scheme,
       scheme == "file" ? "Give the path without file://"
                        : "Mount the bucket as a folder, or copy the archive to one, and give that path");
}

bool holds_all_ranks(const index_record& index) {
  return index.ranks.empty() || index.ranks.size() >= index.ranks.front().world_size;
}

bool holds_rank(const index_record& index, std::uint32_t rank, std::uint32_t world_size) {
  return std::ranges::any_of(
      index.ranks, [&](const rank_record& one) { return one.rank == rank && one.world_size == world_size; });
}

bool serve_the_same_job(const index_record& first, const index_record& second) {
  const auto size_of = [](const index_record& one) {
    return one.ranks.empty() ? 0 : one.ranks.front().world_size;
  };
  return first.machine == second.machine && size_of(first) == size_of(second);
}

bool are_parts_of_one_capture(const index_record& first, const index_record& second) {
  return !holds_all_ranks(first) && !holds_all_ranks(second) &&
         first.ranks.front().capture_id == second.ranks.front().capture_id &&
         first.ranks.front().world_size == second.ranks.front().world_size;
}

bool is_better(const listed_archive& first, const listed_archive& second) {
  return merit_of(first) > merit_of(second);
}

std::vector<listed_archive> list_archives(
    const std::vector<std::string>& paths,
    const std::function<void(const std::string&, const error&)>& on_failure) {
  std::vector<listed_archive> all;
  for (const std::string& path : paths) {
    try {
      all.push_back({std::make_unique<archive>(path)});
    } catch (const error& problem) {
      if (on_failure) on_failure(path, problem);
    }
  }
  for (listed_archive& one : all) examine_capture(one, all);
  std::ranges::sort(all, [](const listed_archive& first, const listed_archive& second) {
    if (merit_of(first) != merit_of(second)) return is_better(first, second);
    return first.file->path() < second.file->path();
  });
  return all;
}

std::vector<listed_archive> readable_archives(
    const std::string& path, const std::function<void(const std::string&, const error&)>& on_failure) {
  try {
    std::error_code ignored;
    return list_archives(std::filesystem::is_directory(path, ignored) ? archives_in(path) : std::vector{path},
                         on_failure);
  } catch (const error&) {
    return {};
  }
}

}  // namespace medusa
