#include "cli/other_hosts.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "cli/supervisor.hpp"
#include "serialization/pending_file.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view folder_prefix = ".medusa-capture-";
constexpr std::string_view head_mark = ".medusa-head";
// Hosts join as their ranks first vote, which all do at the same time.
constexpr double seconds_to_join = 3;
constexpr double seconds_between_looks = 0.5;

std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code problem;
  for (fs::directory_iterator each(folder, problem); each != fs::directory_iterator();
       each.increment(problem))
    names.push_back(each->path().filename());
  return names;
}

std::string host_text(const std::string& name) {
  return name.ends_with("+0") ? "a host with no ranks" : "the host of rank " + name.substr(0, name.find('+'));
}

std::string read_mark(const std::string& path) {
  constexpr std::uint64_t most_bytes = 4096;
  const file in = file::open_regular(path);
  return in.read_at(0, std::min(in.size(), most_bytes));
}

}  // namespace

other_hosts::other_hosts(const options& chosen, const destination& target, capture_lock& lock)
    : lock_(lock),
      shared_folder_(target.folder()),
      archive_name_(chosen.no_ranks ? "" : target.chosen_name()),
      has_ranks_(!chosen.no_ranks),
      timeout_(static_cast<double>(settings::peer_timeout_seconds())) {
  if (timeout_ != 0) timeout_ = std::max(timeout_, chosen.timeout);
  if (has_ranks_) return;
  earlier_folders_ = meeting_folders();
  static_cast<void>(file(fs::path(shared_folder_) / head_mark, O_WRONLY | O_CREAT));
}

other_hosts::~other_hosts() {
  std::error_code ignored;
  if (!has_ranks_) fs::remove(fs::path(shared_folder_) / head_mark, ignored);
  if (!has_joined()) return;
  try {
    mark("left");
    if (std::ranges::all_of(look(), [](const auto& each) { return each.second.marks.contains("left"); }))
      fs::remove_all(folder_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): another host is removing the folder
  }
}

// ---- The marks

std::set<std::string> other_hosts::meeting_folders() const {
  std::set<std::string> found;
  for (const std::string& name : names_in(shared_folder_)) {
    if (name.starts_with(folder_prefix)) found.insert(name);
  }
  return found;
}

void other_hosts::mark(const std::string& what, const std::string& contents) const {
  const std::string path = fmt::format("{}/{}.{}", folder_, own_name_, what);
  if (contents.empty()) return static_cast<void>(file(path, O_WRONLY | O_CREAT));
  pending_file whole(path);
  whole.contents().write(contents);
  whole.publish();
}

other_hosts::host_map other_hosts::look() const {
  host_map hosts;
  const std::string next = fmt::format("{}.", steps_);
  for (const std::string& name : names_in(folder_)) {
    const std::size_t plus = name.find('+');
    const std::size_t dot = name.find('.');
    if (dot == std::string::npos || plus >= dot) continue;
    host& one = hosts[name.substr(0, dot)];
    one.ranks = std::strtoull(&name[plus + 1], nullptr, 10);
    const std::string what = name.substr(dot + 1);
    one.marks.insert(what);
    if (what.starts_with(next)) one.step = what.substr(next.size());
  }
  return hosts;
}

std::optional<std::string> other_hosts::failure_among(const host_map& hosts) const {
  for (const auto& [name, one] : hosts) {
    if (name == own_name_ || !one.marks.contains("failed")) continue;
    return fmt::format("{} has failed: {}", host_text(name),
                       read_mark(fmt::format("{}/{}.failed", folder_, name)));
  }
  return std::nullopt;
}

// ---- Joining

void other_hosts::join(const std::string& folder, const std::string& name) {
  folder_ = fs::path(shared_folder_) / folder;
  std::error_code problem;
  if (!fs::create_directory(folder_, problem) && problem)
    fail("cannot make {}: {}", folder_, problem.message());
  own_name_ = name;
  since_joining_ = {};
  mark("joined", archive_name_);
}

void other_hosts::withdraw() {
  std::error_code ignored;
  for (const std::string& name : names_in(folder_)) {
    if (name.starts_with(own_name_ + '.')) fs::remove(fs::path(folder_) / name, ignored);
  }
  fs::remove(folder_, ignored);
  own_name_.clear();
}

void other_hosts::join_by_ranks(const stories& processes) {
  if (processes.empty()) return;
  std::set<std::uint32_t> ranks;
  for (const process_story& story : processes) {
    if (!story.began) return;
    ranks.insert(story.began->rank);
  }
  const std::string name = fmt::format("{}+{}", *ranks.begin(), ranks.size());
  if (name == own_name_) return;
  if (has_joined()) withdraw();
  const process_began& first = *processes.front().began;
  world_size_ = first.world_size;
  std::error_code ignored;
  if (ranks.size() < world_size_ || fs::exists(fs::path(shared_folder_) / head_mark, ignored))
    join(fmt::format("{}{:016x}", folder_prefix, first.capture_id), name);
}

// A launcher can hide that the command is one of several hosts'. Its start then either lacks ranks, or comes
// to a standstill before its first stage, while the other hosts wait for the lock.
void other_hosts::unlock_if_others_are_needed(std::size_t files) {
  constexpr double longest_standstill = 120;
  if (std::exchange(files_, files) != files) since_new_file_ = {};
  if (!lock_.is_held()) return;
  if (has_joined() && since_joining_.seconds() > seconds_to_join / 3) return lock_.release();
  const bool has_begun_a_stage = world_size_ != 0;
  if (has_begun_a_stage || since_new_file_.seconds() <
                               (timeout_ == 0 ? longest_standstill : std::min(timeout_, longest_standstill)))
    return;
  log_line("the command may be waiting for other hosts, so other captures no longer wait for this one");
  lock_.release();
}

void other_hosts::watch(const stories& processes, std::size_t files) {
  unlock_if_others_are_needed(files);
  if (!has_ranks_ && !processes.empty())
    fail("the command has begun a stage on this host, despite --no-ranks");
  if (has_ranks_ && steps_ == 0 && !is_alone_) join_by_ranks(processes);
  if (!has_ranks_ && !has_joined()) {
    for (const std::string& folder : meeting_folders()) {
      if (!earlier_folders_.contains(folder)) return join(folder, fmt::format("{:x}+0", random_number()));
    }
  }
  if (!has_joined() || since_looking_.seconds() < seconds_between_looks) return;
  since_looking_ = {};
  if (const std::optional<std::string> failure = failure_among(look())) throw error(*failure);
}

// ---- Waiting

void other_hosts::require_own_archive(const host_map& hosts) const {
  for (const auto& [name, one] : hosts) {
    if (archive_name_.empty() || name == own_name_ ||
        read_mark(fmt::format("{}/{}.joined", folder_, name)) != archive_name_)
      continue;
    fail("{} writes to the same file, and one host's ranks would replace the other's. Give -o a folder",
         host_text(name));
  }
}

std::optional<std::string> other_hosts::laggard(const host_map& hosts, const std::string& step) const {
  std::optional<std::string> found;
  for (const auto& [name, one] : hosts) {
    if (one.step == step || name == own_name_) continue;
    if (one.step) {
      fail("{} has gone on to {}, and this host to {}. Give `medusa capture` the same options on every host",
           host_text(name), in_quotes(*one.step), in_quotes(step));
    }
    if (one.marks.contains("left")) fail("{} has ended its capture early", host_text(name));
    if (!found) found = host_text(name);
  }
  return found;
}

void other_hosts::keep_waiting(progress& clock, const std::string& for_whom) const {
  if (timeout_ != 0 && clock.seconds() > timeout_)
    fail("{} has not caught up with this one in {} s ({})", for_whom, timeout_, settings::peer_timeout);
  if (clock.is_due()) log_line(fmt::format("waiting for {} for {:.0f} s", for_whom, clock.seconds()));
  stop_if_asked(std::chrono::milliseconds(25));
}

void other_hosts::meet(const std::string& step) {
  if (!has_joined()) return;
  lock_.release();
  mark(fmt::format("{}.{}", steps_, step));
  for (progress clock;;) {
    const host_map hosts = look();
    if (const std::optional<std::string> failure = failure_among(hosts)) throw error(*failure);
    std::uint64_t ranks = 0;
    for (const auto& [name, one] : hosts) ranks += one.ranks;
    if (ranks < world_size_ && since_joining_.seconds() > seconds_to_join) {
      log_line(fmt::format("the other hosts do not write to {}, so this one cannot wait for them",
                           shared_folder_));
      is_alone_ = true;
      return withdraw();
    }
    const std::optional<std::string> late = ranks < world_size_ ? "another host" : laggard(hosts, step);
    if (!late) {
      if (steps_++ == 0) require_own_archive(hosts);
      return;
    }
    keep_waiting(clock, *late);
  }
}

std::optional<std::string> other_hosts::next_step() const {
  if (!has_joined()) return std::nullopt;
  for (const auto& [name, one] : look()) {
    if (one.step) return one.step;
  }
  return std::nullopt;
}

std::string other_hosts::wait_for_next_step() const {
  if (!has_joined()) fail("the command has ended, and no host with ranks has written to {}", shared_folder_);
  for (progress clock;; keep_waiting(clock, "a host with ranks")) {
    if (const std::optional<std::string> failure = failure_among(look())) throw error(*failure);
    if (std::optional<std::string> step = next_step()) return std::move(*step);
  }
}

void other_hosts::report_failure(const std::string& cause) noexcept {
  if (!has_joined() || std::exchange(has_failed_, true)) return;
  try {
    const std::optional<std::string> earlier = failure_among(look());
    if (!earlier) mark("failed", cause);
    if (earlier && earlier != cause) log_line(*earlier);
  } catch (const std::exception& problem) {
    log_line(fmt::format("the other hosts cannot be told of this failure: {}", problem.what()));
  }
}

}  // namespace medusa::cli
