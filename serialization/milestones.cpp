#include "serialization/milestones.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <ctime>

#include "serialization/container.hpp"

namespace medusa {
namespace {

std::string path_in(const std::string& folder) { return folder + "/milestones"; }

}  // namespace

std::uint64_t boot_time() {
  timespec time{};
  clock_gettime(CLOCK_BOOTTIME, &time);
  return time.tv_sec * 1'000'000 + time.tv_nsec / 1000;
}

void write_milestone(const std::string& folder, milestone which) noexcept {
  try {
    const milestone_passed passed{boot_time(), getpid(), which};
    file(path_in(folder), O_WRONLY | O_CREAT | O_APPEND, 0600).write(bytes_of(passed));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): see the declaration
  }
}

std::vector<milestone_passed> read_milestones(const std::string& folder) {
  std::vector<milestone_passed> all;
  if (access(path_in(folder).c_str(), F_OK) != 0) return all;
  const std::string bytes = read_whole_file(path_in(folder));
  for (std::string_view left = bytes; left.size() >= sizeof(milestone_passed);
       left.remove_prefix(sizeof(milestone_passed)))
    all.push_back(from_bytes<milestone_passed>(left));
  return all;
}

}  // namespace medusa
