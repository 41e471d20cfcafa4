#include "cli/destination.hpp"

#include <algorithm>
#include <filesystem>

#include "cli/output.hpp"
#include "cli/supervisor.hpp"
#include "serialization/archive_folder.hpp"
#include "serialization/pending_file.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

namespace fs = std::filesystem;

// A link stays a link: the file that it leads to is replaced.
std::string file_to_replace(const std::string& path) {
  std::error_code problem;
  const fs::file_status status = fs::status(path, problem);
  if (fs::exists(status) && !fs::is_regular_file(status)) fail("{} is not a regular file", path);
  if (status.type() == fs::file_type::none) fail("cannot write {}: {}", path, problem.message());
  return fs::exists(status) && fs::is_symlink(path) ? fs::canonical(path).string() : path;
}

void require_no_other_hosts_ranks(const std::string& path, const index_record& index) {
  for (const listed_archive& there : list_archives({path})) {
    if (!are_parts_of_one_capture(there.index(), index)) continue;
    const std::uint32_t rank = there.index().ranks.front().rank;
    if (rank == index.ranks.front().rank) continue;
    fail("the host of rank {} has written its part of this capture to {} already. Give -o a folder", rank,
         path);
  }
}

// Whether both archives are for the same number of ranks on the same kind of machine.
bool serve_the_same_job(const index_record& first, const index_record& second) {
  return first.machine == second.machine && !first.ranks.empty() && !second.ranks.empty() &&
         first.ranks.front().world_size == second.ranks.front().world_size;
}

}  // namespace

destination::destination(const std::string& given) : given_(given) {
  std::error_code problem;
  if (given.ends_with('/') && !fs::create_directories(given, problem) && problem) {
    fail("cannot make the folder {}: {}", given, problem.message());
  }
  is_folder_ = fs::is_directory(given, problem);
  const pending_file trial(is_folder_ ? (fs::path(given) / "").string() : file_to_replace(given));
  if (!is_folder_) return;
  for (const listed_archive& one : readable_archives(given)) {
    if (!one.index().ranks.empty()) earlier_captures_.insert(one.index().ranks.front().capture_id);
  }
}

std::string destination::folder() const {
  return is_folder_ ? fs::absolute(given_) : fs::absolute(file_to_replace(given_)).parent_path();
}

std::string destination::chosen_name() const {
  return is_folder_ ? "" : fs::path(file_to_replace(given_)).filename().string();
}

std::string destination::publish(const file& candidate, const index_record& index) const {
  constexpr std::uint64_t step = 4 << 20;
  std::string path = is_folder_ ? (fs::path(given_) / archive_name_for(index)).string() : given_;
  pending_file pending(file_to_replace(path));
  const std::uint64_t size = candidate.size();
  progress clock;
  for (std::uint64_t done = 0; done < size; done += step) {
    if (clock.is_due()) log_line(fmt::format("writing {}: {} of {}", path, size_text(done), size_text(size)));
    pending.contents().write(candidate.read_at(done, std::min(step, size - done)));
    stop_if_asked();
  }
  require_no_other_hosts_ranks(path, index);
  pending.publish();
  return path;
}

// A complete capture stays until the new one is complete too. No clock is trusted, and two captures that run
// at the same time never remove each other, because each removes only what was there before it began.
void destination::tidy_up(const std::string& published) const {
  if (!is_folder_) return;
  const std::vector<listed_archive> all = readable_archives(given_);
  const auto own = std::ranges::find_if(all, [&](const listed_archive& one) {
    return fs::path(one.file->path()).filename() == fs::path(published).filename();
  });
  if (own == all.end()) return;
  const auto is_new = [&](const listed_archive& one) {
    return &one == &*own || are_parts_of_one_capture(one.index(), own->index());
  };
  for (const listed_archive& old : all) {
    const bool is_replaced = std::ranges::any_of(all, [&](const listed_archive& one) {
      return is_new(one) && serve_the_same_job(one.index(), old.index());
    });
    if (!is_replaced || is_new(old) || !old.has_given_name ||
        !earlier_captures_.contains(old.index().ranks.front().capture_id) ||
        (old.ranks_lacking == 0 && own->ranks_lacking != 0))
      continue;
    std::error_code problem;
    if (fs::remove(old.file->path(), problem))
      log_line(fmt::format("removed {}, which this capture replaces", old.file->path()));
    if (problem) log_line(fmt::format("warning: cannot remove {}: {}", old.file->path(), problem.message()));
  }
  if (own->ranks_lacking == 0) return;
  log_line(
      fmt::format("{} does not yet hold the other {} of this capture. Until it does, starts prefer any "
                  "complete capture that is there",
                  given_, count_text(own->ranks_lacking, "rank")));
}

}  // namespace medusa::cli
