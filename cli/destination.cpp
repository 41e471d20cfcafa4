#include "cli/destination.hpp"

#include <algorithm>
#include <filesystem>

#include "cli/leftovers.hpp"
#include "cli/output.hpp"
#include "cli/supervisor.hpp"
#include "restore/archive/software.hpp"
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

// A file that another capture has replaced meanwhile has the same path, and another mark.
std::string mark_of(const listed_archive& one) {
  const index_record& index = one.index();
  return fmt::format("{} {} {}", one.file->path(), index.created,
                     index.ranks.empty() ? 0 : index.ranks.front().capture_id);
}

// Returns the origins of all the archives of this one's capture. It is empty if one of them has none.
std::vector<origin_record> origins_of_capture(const listed_archive& one,
                                              const std::vector<listed_archive>& all) {
  std::vector<origin_record> origins;
  try {
    for (const listed_archive& part : all) {
      if (&part != &one && !are_parts_of_one_capture(part.index(), one.index())) continue;
      std::optional<origin_record> origin = get_origin(*part.file);
      if (!origin) return {};
      origins.push_back(std::move(*origin));
    }
  } catch (const error&) {
    return {};
  }
  return origins;
}

// Whether an older capture ran the same commands as the new one, and with the software that this host has.
// Pods of an older image, or of a release that stored no origin, may still need any other.
bool is_repeated(const std::vector<origin_record>& older, const std::vector<origin_record>& newer,
                 const command_outline& own, installed_software& software) {
  bool has_own = false;
  for (const origin_record& origin : older) {
    const command_outline outline = outline_of(origin);
    if (std::ranges::none_of(newer, [&](const origin_record& one) { return outline_of(one) == outline; }))
      return false;
    if (outline != own) continue;
    if (!software.changes_since(origin).empty()) return false;
    has_own = true;
  }
  return has_own;
}

void copy_into(const pending_file& pending, const file& candidate, const std::string& path) {
  constexpr std::uint64_t step = 4 << 20;
  const std::uint64_t size = candidate.size();
  progress clock;
  for (std::uint64_t done = 0; done < size; done += step) {
    if (clock.is_due()) log_line(fmt::format("writing {}: {} of {}", path, size_text(done), size_text(size)));
    pending.contents().write(candidate.read_at(done, std::min(step, size - done)));
    stop_if_asked();
  }
}

}  // namespace

destination::destination(const std::string& given) : given_(given) {
  std::error_code problem;
  if (given.ends_with('/') && !fs::create_directories(given, problem) && problem) {
    fail("cannot make the folder {}: {}", given, problem.message());
  }
  is_folder_ = fs::is_directory(given, problem);
  const pending_file trial(is_folder_ ? (fs::path(given) / "").string() : file_to_replace(given));
  remove_leftovers_in(folder());
  if (!is_folder_) return;
  for (const listed_archive& one : readable_archives(given)) earlier_archives_.insert(mark_of(one));
}

std::string destination::folder() const {
  return is_folder_ ? fs::absolute(given_) : fs::absolute(file_to_replace(given_)).parent_path();
}

std::string destination::chosen_name() const {
  return is_folder_ ? "" : fs::path(file_to_replace(given_)).filename().string();
}

std::string destination::publish(const file& candidate, const index_record& index,
                                 const origin_record& origin) const {
  std::string path =
      is_folder_ ? (fs::path(given_) / archive_name_for(index, tag_of(origin))).string() : given_;
  // Where a volume's locks do not reach other hosts, a capture there may take this file for a leftover.
  for (int tries_left = 3;; --tries_left) {
    pending_file pending(file_to_replace(path));
    try {
      copy_into(pending, candidate, path);
      require_no_other_hosts_ranks(path, index);
      pending.publish();
      return path;
    } catch (const error&) {
      if (tries_left == 0 || !pending.was_removed()) throw;
    }
  }
}

// A complete capture stays until the new one is complete too. No clock is trusted, and two captures that run
// at the same time never remove each other, because each removes only what was there before it began.
void destination::tidy_up(const std::string& published, const origin_record& origin,
                          const std::string& program) const {
  if (!is_folder_) return;
  const std::vector<listed_archive> all = readable_archives(given_);
  const auto own = std::ranges::find_if(all, [&](const listed_archive& one) {
    return fs::path(one.file->path()).filename() == fs::path(published).filename();
  });
  if (own == all.end()) return;
  const std::vector<origin_record> newer = origins_of_capture(*own, all);
  installed_software software(program);
  for (const listed_archive& old : all) {
    const bool is_new = &old == &*own || are_parts_of_one_capture(old.index(), own->index());
    if (is_new || !serve_the_same_job(own->index(), old.index()) || !old.has_given_name ||
        !earlier_archives_.contains(mark_of(old)) || (old.ranks_lacking == 0 && own->ranks_lacking != 0) ||
        !is_repeated(origins_of_capture(old, all), newer, outline_of(origin), software))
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
