// All the processes that descend from this one, wherever they move: it adopts those that lose their parent.
#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace medusa::cli {

// For use under supervise(), whose signals it relies on.
class process_tree {
 public:
  // Children that this process has already are no part of the tree: a shell's `2> >(tee log)` makes one.
  process_tree();
  ~process_tree();
  process_tree(const process_tree&) = delete;
  process_tree& operator=(const process_tree&) = delete;

  // `prepare` runs in the new process, before the command replaces it.
  void start(const std::vector<std::string>& command, const std::function<void()>& prepare);
  // The command's status, as waitpid gives it, once it has ended.
  [[nodiscard]] std::optional<int> ending() { return ending_of(command_); }
  // The same two for a further command, which is stopped with the first.
  pid_t start_beside(const std::vector<std::string>& command, const std::function<void()>& prepare);
  [[nodiscard]] std::optional<int> ending_of(pid_t started);

  // Sends SIGTERM, and SIGKILL to whatever is left some seconds or a request to stop later.
  // True if there was such a request.
  bool stop();
  // The ids of the processes. Where /proc belongs to another namespace, it gives their groups' ids, negated.
  [[nodiscard]] std::vector<pid_t> members();

 private:
  // False if there is no child left.
  bool reap();
  void signal_all(int number);

  std::set<pid_t> spared_;
  pid_t command_ = 0;
  std::map<pid_t, std::optional<int>> endings_;  // of the processes that it started
};

// "exited with status 3", "was killed by signal 9 (Killed)".
[[nodiscard]] std::string ending_text(int status);

}  // namespace medusa::cli
