#include "cli/plan/memory_room.hpp"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

namespace medusa::cli {
namespace {

// The number that follows `label` in a file, or that begins the file if there is no label.
std::optional<std::uint64_t> number_in(const std::string& path, const std::string& label = "") {
  std::ifstream in(path);
  for (std::string word; word != label && in >> word;) {
  }
  std::uint64_t number = 0;
  return in >> number ? std::optional(number) : std::nullopt;
}

bool lists_memory(const std::string& list) {
  return (',' + list + ',').find(",memory,") != std::string::npos;
}

// The lines of /proc/self/cgroup are "number:controllers:path". Version 2 has no controllers there.
std::optional<std::string> own_group(const std::string& root, bool is_version_2) {
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    if (is_version_2 ? controllers.empty() : lists_memory(controllers)) return path;
  }
  return std::nullopt;
}

std::uint64_t room_in_group(const std::string& folder, bool is_version_2) {
  const auto number = [&](const char* name, std::uint64_t otherwise, const std::string& label = "") {
    return number_in(folder + "/memory." + name, label).value_or(otherwise);
  };
  // In version 1, memory.stat also gives the limit of the groups above, which a container cannot see.
  const std::uint64_t limit = is_version_2
                                  ? std::min(number("max", UINT64_MAX), number("high", UINT64_MAX))
                                  : std::min(number("limit_in_bytes", UINT64_MAX),
                                             number("stat", UINT64_MAX, "hierarchical_memory_limit"));
  const std::string prefix = is_version_2 ? "" : "total_";
  const std::uint64_t cached =
      number("stat", 0, prefix + "active_file") + number("stat", 0, prefix + "inactive_file");
  const std::uint64_t used = number(is_version_2 ? "current" : "usage_in_bytes", 0);
  return limit - std::min(limit, used - std::min(used, cached));
}

// `mounted` is the group that shows at `mount_point`. In a container it is usually the container's own.
std::uint64_t room_in_mount(const std::string& root, const std::string& mounted,
                            const std::string& mount_point, bool is_version_2) {
  const std::optional<std::string> group = own_group(root, is_version_2);
  if (!group) return UINT64_MAX;
  const std::string prefix = mounted == "/" ? "" : mounted;
  std::string below = group->starts_with(prefix + '/') ? group->substr(prefix.size()) : "";
  const std::string top = root + mount_point;
  std::uint64_t room = room_in_group(top, is_version_2);
  for (; !below.empty(); below.resize(below.rfind('/')))
    room = std::min(room, room_in_group(top + below, is_version_2));
  return room;
}

}  // namespace

std::uint64_t memory_room(const std::string& root) {
  std::uint64_t room = number_in(root + "/proc/meminfo", "MemAvailable:").value_or(0) << 10;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // "id parent device root mount-point options ... - type source options"
    std::istringstream fields(line);
    std::vector<std::string> words;
    for (std::string word; fields >> word;) words.push_back(word);
    const auto dash = std::ranges::find(words, "-");
    if (dash - words.begin() < 6 || words.end() - dash < 4) continue;
    if (dash[1] == "cgroup2" || (dash[1] == "cgroup" && lists_memory(dash[3])))
      room = std::min(room, room_in_mount(root, words[3], words[4], dash[1] == "cgroup2"));
  }
  return room;
}

}  // namespace medusa::cli
