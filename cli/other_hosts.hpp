// Keeps the captures of several hosts in step, if they write to the same folder.
//
// The ranks of a job fail when one of them is stopped, and a new rank can join a job that is about to be
// stopped. So no host may stop its command until all have finished with theirs, and none may start it again
// until all have stopped. Each host marks the steps that it has reached with empty files, in a hidden folder
// that is named after the id of the capture's first start:
//
//   HOST.joined    holds the archive's name, if the user has chosen one
//   HOST.N.STEP    the host has reached its Nth step, and that step is STEP
//   HOST.failed    holds the cause
//   HOST.left      the last host to leave removes the hidden folder
//
// HOST is the host's first rank and its number of ranks, such as "8+8". A capture whose ranks are all on one
// host writes none of these, unless a host with no ranks has announced itself with the file `.medusa-head` in
// the shared folder. If the hosts turn out not to share the folder, each goes on by itself.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "cli/capture_lock.hpp"
#include "cli/commands.hpp"
#include "cli/destination.hpp"
#include "cli/output.hpp"
#include "cli/story.hpp"

namespace medusa::cli {

// The step before each start but the first, and the last step of a capture.
inline constexpr const char* starting_step = "starting";
inline constexpr const char* publishing_step = "publishing";

// For use under supervise().
class other_hosts {
 public:
  // `lock` is released if those who wait for it may be this engine's other hosts.
  other_hosts(const options& chosen, const destination& target, capture_lock& lock);
  ~other_hosts();
  other_hosts(const other_hosts&) = delete;
  other_hosts& operator=(const other_hosts&) = delete;

  [[nodiscard]] bool has_joined() const { return !own_name_.empty(); }
  // Whether the other hosts have turned out to write to other folders.
  [[nodiscard]] bool is_alone() const { return is_alone_; }
  // Call it again and again while a start runs. It joins the other hosts once `processes` show that there are
  // any, and throws if one of them has failed. `files` counts those that the start has opened.
  void watch(const stories& processes, std::size_t files);
  // Marks the next step as reached, and waits for every other host to reach it. Throws if one fails, takes
  // another step or takes too long. It does nothing unless this host has joined others.
  void meet(const std::string& step);
  // Tells the other hosts why this one fails. If one of them failed first, it logs that host's cause.
  void report_failure(const std::string& cause) noexcept;

  // ---- For a host that has no ranks, and so follows the others

  // Returns the next step, if another host has reached it.
  [[nodiscard]] std::optional<std::string> next_step() const;
  [[nodiscard]] std::string wait_for_next_step() const;

 private:
  struct host {
    std::uint64_t ranks = 0;
    std::optional<std::string> step;  // the step that is next for this process, if that host has reached it
    std::set<std::string> marks;
  };
  using host_map = std::map<std::string, host>;

  [[nodiscard]] std::set<std::string> meeting_folders() const;
  void join(const std::string& folder, const std::string& name);
  void join_by_ranks(const stories& processes);
  void withdraw();
  void unlock_if_others_are_needed(std::size_t files);
  void mark(const std::string& what, const std::string& contents = "") const;
  [[nodiscard]] host_map look() const;
  [[nodiscard]] std::optional<std::string> failure_among(const host_map& hosts) const;
  void require_own_archive(const host_map& hosts) const;
  // Returns a host that has not reached `step`, or nothing.
  [[nodiscard]] std::optional<std::string> laggard(const host_map& hosts, const std::string& step) const;
  void keep_waiting(progress& clock, const std::string& for_whom) const;

  capture_lock& lock_;
  std::string shared_folder_;
  std::string archive_name_;
  bool has_ranks_;
  double timeout_;
  std::set<std::string>
      earlier_folders_;  // those of other captures, which a host with no ranks must not join

  std::string folder_;
  std::string own_name_;
  std::uint64_t world_size_ = 0;
  std::uint32_t steps_ = 0;  // how many this host has passed
  progress since_joining_;
  progress since_looking_;
  std::size_t files_ = 0;
  progress since_new_file_;
  bool is_alone_ = false;  // the other hosts do not share the folder
  bool has_failed_ = false;
};

}  // namespace medusa::cli
