#include "cli/process_tree.hpp"

#include <dirent.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <csignal>
#include <cstring>
#include <map>
#include <memory>

#include "cli/environment.hpp"
#include "cli/output.hpp"
#include "cli/supervisor.hpp"
#include "support/error.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

constexpr double seconds_to_obey = 10;
constexpr double seconds_to_die = 60;  // the driver can take long to free a large process's memory

pid_t number_at_start(std::string_view text) {
  pid_t number = 0;
  std::from_chars(text.begin(), text.end(), number);
  return number;
}

// 0 if the process has gone.
pid_t parent_of(pid_t process) {
  try {
    // "pid (name) S parent ...", where the name may hold anything.
    const std::string line = read_whole_file(fmt::format("/proc/{}/stat", process));
    return number_at_start(std::string_view(line).substr(line.rfind(')') + 4));
  } catch (const std::exception&) {
    return 0;
  }
}

// A /proc of another PID namespace has numbers that mean other processes here.
bool proc_is_ours() {
  std::array<char, 32> self{};
  return readlink("/proc/self", self.data(), self.size() - 1) > 0 && number_at_start(self.data()) == getpid();
}

std::multimap<pid_t, pid_t> children_by_parent() {
  std::multimap<pid_t, pid_t> children;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir("/proc"), closedir);
  while (const dirent* entry = listing ? readdir(listing.get()) : nullptr) {
    if (const pid_t process = number_at_start(entry->d_name)) children.emplace(parent_of(process), process);
  }
  return children;
}

}  // namespace

process_tree::process_tree() {
  const std::vector<pid_t> earlier = members();
  spared_.insert(earlier.begin(), earlier.end());
  if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) fail_with_errno("prctl(PR_SET_CHILD_SUBREAPER)");
}

process_tree::~process_tree() {
  try {
    stop();
  } catch (const std::exception& problem) {
    log_line(problem.what());
  }
}

void process_tree::start(const std::vector<std::string>& command, const std::function<void()>& prepare) {
  command_ = start_beside(command, prepare);
}

pid_t process_tree::start_beside(const std::vector<std::string>& command,
                                 const std::function<void()>& prepare) {
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) fail_with_errno("fork");
  if (child > 0) {
    endings_[child].reset();
    return child;
  }
  // In a group of its own, a script's `kill 0` reaches only the script.
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  if (getppid() != parent) _exit(1);
  _exit(reporting_errors([&] {
    prepare();
    return execute(command);
  }));
}

bool process_tree::reap() {
  int status = 0;
  pid_t ended = 0;
  while ((ended = waitpid(-1, &status, WNOHANG)) > 0) {
    if (const auto own = endings_.find(ended); own != endings_.end() && !own->second) own->second = status;
    spared_.erase(ended);
  }
  return ended == 0;
}

std::optional<int> process_tree::ending_of(pid_t started) {
  reap();
  return endings_.at(started);
}

std::vector<pid_t> process_tree::members() {
  std::vector<pid_t> found;
  if (!reap()) return found;
  if (!proc_is_ours()) {
    for (const auto& [started, ending] : endings_) found.push_back(-started);
    return found;
  }
  std::multimap<pid_t, pid_t> children = children_by_parent();
  const auto add_children = [&](pid_t parent) {
    while (const auto child = children.extract(parent)) {
      if (!spared_.contains(child.mapped())) found.push_back(child.mapped());
    }
  };
  add_children(getpid());
  // NOLINTNEXTLINE(modernize-loop-convert): the list grows
  for (std::size_t i = 0; i < found.size(); ++i) add_children(found[i]);
  return found;
}

void process_tree::signal_all(int number) {
  for (const pid_t member : members()) kill(member, number);
}

bool process_tree::stop() {
  // With no one to spare, having no child is the whole answer, and needs no look through /proc.
  const auto any_left = [&] { return spared_.empty() ? reap() : !members().empty(); };
  if (!any_left()) return false;
  const progress clock;
  signal_all(SIGTERM);
  signal_all(SIGCONT);
  bool asked = false;
  while (any_left() && clock.seconds() < seconds_to_obey + seconds_to_die) {
    if (asked || clock.seconds() > seconds_to_obey) signal_all(SIGKILL);
    asked |= wait_for_stop_request(std::chrono::milliseconds(100));
  }
  for (const pid_t member : members()) {
    log_line(fmt::format("warning: process {} does not end, even after SIGKILL", member));
    spared_.insert(member);
  }
  return asked;
}

std::string ending_text(int status) {
  if (WIFEXITED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return fmt::format("was killed by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

}  // namespace medusa::cli
