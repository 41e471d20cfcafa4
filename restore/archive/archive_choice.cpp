#include "restore/archive/archive_choice.hpp"

#include <algorithm>
#include <filesystem>
#include <optional>

#include "restore/reporting/miss.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

// Calls `open`, and turns a failure to find or read a file into the miss `archive_missing`.
template <typename Open>
auto or_missing(Open open) {
  try {
    return open();
  } catch (const damaged_archive&) {
    throw;
  } catch (const unknown_archive_version&) {
    throw;
  } catch (const error& failure) {
    throw miss(reason::archive_missing, failure.what());
  }
}

std::unique_ptr<archive> open_file(const std::string& path) {
  return or_missing([&] { return std::make_unique<archive>(path); });
}

std::vector<std::string> candidates_at(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored)) return {path};
  std::vector<std::string> paths = or_missing([&] { return archives_in(path); });
  if (paths.empty()) missed(reason::archive_missing, "the folder {} holds no archive", path);
  return paths;
}

void check_machine(const machine_record& recorded, const machine_record& machine) {
  if (recorded.gpu != machine.gpu)
    missed(reason::gpu_changed, "the archive was made on {}, this is {}", recorded.gpu, machine.gpu);
  if (recorded.driver != machine.driver) {
    missed(reason::driver_changed, "the archive was made with driver {}, this is {}", recorded.driver,
           machine.driver);
  }
}

}  // namespace

std::unique_ptr<archive> choose_archive(const std::string& path, const machine_record& machine) {
  // The file with the usual name for this machine is tried first. The others follow, since users rename
  // files.
  std::vector<std::string> paths = candidates_at(path);
  const std::string expected = '/' + archive_name_for(machine);
  std::ranges::sort(paths, {},
                    [&](const std::string& one) { return std::pair(!one.ends_with(expected), one); });

  std::optional<miss> closest;  // an archive for the same GPU model is closer than one for another
  for (const std::string& one : paths) {
    try {
      std::unique_ptr<archive> opened = open_file(one);
      if (opened->index().ranks.empty() && opened->index().machine == machine_record{})
        missed(reason::stage_changed, "the archive was made from a program with no stages and no graphs");
      check_machine(opened->index().machine, machine);
      return opened;
    } catch (const error&) {
      const miss refusal = miss::from_current_exception();
      if (!closest || (closest->why() == reason::gpu_changed && refusal.why() == reason::driver_changed))
        closest = refusal;
    }
  }
  if (paths.size() == 1) throw miss(*closest);
  missed(closest->why(), "none of the {} archives in {} is for this machine; of the closest, {}",
         paths.size(), path, closest->what());
}

std::unique_ptr<archive> any_archive(const std::string& path) {
  return open_file(candidates_at(path).front());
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
