#include "restore/archive/archive_choice.hpp"

#include <algorithm>
#include <filesystem>
#include <optional>

#include "restore/archive/likeness.hpp"
#include "restore/reporting/miss.hpp"
#include "serialization/archive_folder.hpp"
#include "serialization/unstaged.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

// Returns the miss for the exception that is being handled, which comes from opening a file or a folder.
miss failure_to_open() {
  try {
    throw;
  } catch (const damaged_archive&) {
    return miss::from_current_exception();
  } catch (const unknown_archive_version&) {
    return miss::from_current_exception();
  } catch (const error& failure) {
    return {reason::archive_missing, failure.what()};
  }
}

std::vector<std::string> candidates_at(const std::string& path) {
  std::error_code ignored;
  std::vector<std::string> paths;
  try {
    require_no_url(path);
    if (!std::filesystem::is_directory(path, ignored)) return {path};
    paths = archives_in(path);
  } catch (const error&) {
    throw failure_to_open();
  }
  if (paths.empty()) missed(reason::archive_missing, "the folder {} holds no archive", path);
  return paths;
}

void check_machine(const index_record& index, const machine_record& machine) {
  const machine_record& recorded = index.machine;
  if (index.ranks.empty() && recorded == machine_record{})
    missed(reason::stage_changed, "the archive was made from a program with no stages and no graphs");
  if (recorded.gpu != machine.gpu)
    missed(reason::gpu_changed, "the archive was made on {}, this is {}", recorded.gpu, machine.gpu);
  if (recorded.driver != machine.driver) {
    missed(reason::driver_changed, "the archive was made with driver {}, this is {}", recorded.driver,
           machine.driver);
  }
}

// `machine` may be null, for any machine.
std::unique_ptr<archive> choose(const std::string& path, const machine_record* machine, std::uint32_t rank,
                                std::uint32_t world_size) {
  const std::vector<std::string> paths = candidates_at(path);
  std::optional<miss> unreadable;
  std::optional<miss> closest;  // an archive for the same GPU model is closer than one for another
  std::vector<listed_archive> all = list_archives(paths, [&](const std::string& file, const error&) {
    if (!unreadable) unreadable = failure_to_open();
    if (machine != nullptr && is_named_for(file, *machine)) closest = failure_to_open();
  });
  sort_for_this_process(all);
  std::unique_ptr<archive> without_rank;
  bool lacks_this_part = false;
  for (listed_archive& one : all) {
    const index_record& index = one.index();
    try {
      if (machine != nullptr) check_machine(index, *machine);
    } catch (const miss& refusal) {
      if (!closest || (closest->why() == reason::gpu_changed && refusal.why() == reason::driver_changed))
        closest = refusal;
      continue;
    }
    if (holds_rank(index, rank, world_size) || (world_size == 1 && unstaged::is_in(index)))
      return std::move(one.file);
    const bool is_of_this_job = !index.ranks.empty() && index.ranks.front().world_size == world_size;
    if (!without_rank || (is_of_this_job && !lacks_this_part)) without_rank = std::move(one.file);
    lacks_this_part |= is_of_this_job;
  }
  // The file that cannot be read is probably the missing part of that capture.
  if (unreadable && lacks_this_part) throw miss(*unreadable);
  if (without_rank) return without_rank;
  if (!closest) closest = unreadable;
  if (paths.size() == 1) throw miss(*closest);
  missed(closest->why(), "none of the {} archives in {} is for this machine, and the closest differs too: {}",
         paths.size(), path, closest->what());
}

}  // namespace

std::unique_ptr<archive> choose_archive(const std::string& path, const machine_record& machine,
                                        std::uint32_t rank, std::uint32_t world_size) {
  return choose(path, &machine, rank, world_size);
}

std::unique_ptr<archive> any_archive(const std::string& path, std::uint32_t rank, std::uint32_t world_size) {
  return choose(path, nullptr, rank, world_size);
}

const rank_record& choose_rank(const index_record& index, std::uint32_t rank, std::uint32_t world_size) {
  for (const rank_record& one : index.ranks) {
    if (one.world_size != world_size) {
      missed(reason::ranks_changed, "the archive was made with {}, this start has {}",
             count_text(one.world_size, "rank"), world_size);
    }
    if (one.rank == rank) return one;
  }
  missed(reason::ranks_changed, "the archive does not hold rank {}", rank);
}

}  // namespace medusa
