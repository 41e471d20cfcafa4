#include "cli/supervisor.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "cli/commands.hpp"
#include "cli/environment.hpp"
#include "cli/leftovers.hpp"
#include "cli/output.hpp"
#include "cli/process_tree.hpp"
#include "support/digest.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

// From the supervisor to the worker. Unlike the others, nothing has a reason to ignore it.
constexpr int stop_signal = SIGUSR1;

// Both processes keep these blocked, and take them where they can act on them.
sigset_t awaited_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  sigaddset(&signals, stop_signal);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
    // nohup, and a shell's background jobs, ask for some to be ignored.
    struct sigaction action{};
    if (sigaction(number, nullptr, &action) == 0 && action.sa_handler != SIG_IGN) sigaddset(&signals, number);
  }
  return signals;
}

void block_signals() {
  std::signal(SIGCHLD, SIG_DFL);
  sigset_t signals = awaited_signals();
  // A closed pipe and a limit on file size then give errors, which unwind.
  sigaddset(&signals, SIGPIPE);
  sigaddset(&signals, SIGXFSZ);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
}

// Otherwise a file could take a closed stream's number, and get the messages that are meant for it.
void open_closed_streams() {
  for (int number = 0; number <= STDERR_FILENO; ++number) {
    if (fcntl(number, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) fail_with_errno("cannot open /dev/null");
  }
}

void remove_folder(const std::string& folder) {
  std::error_code problem;
  std::filesystem::remove_all(folder, problem);
  if (problem && access(folder.c_str(), F_OK) == 0) {
    log_line(fmt::format("cannot remove {}: {}", folder, problem.message()));
  }
}

int work_in(const std::string& folder, pid_t supervisor, const std::function<int(const std::string&)>& work) {
  setsid();
  prctl(PR_SET_PDEATHSIG, stop_signal);
  if (getppid() != supervisor) return failure_status;
  const int status = reporting_errors([&] {
    if (mkdir(folder.c_str(), 0700) != 0) {
      fail_with_errno("cannot make a temporary folder in " + temporary_root() +
                      " (TMPDIR chooses another place)");
    }
    const file claim = claim_temporary_folder(folder);
    remove_abandoned_temporary_folders();
    return work(folder);
  });
  remove_folder(folder);
  return status;
}

int end_by_signal(int number) {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, number);
  raise(number);
  sigprocmask(SIG_UNBLOCK, &only, nullptr);
  return 128 + number;  // a container's first process survives its own signal
}

}  // namespace

int supervise(const std::function<int(const std::string& folder)>& work) {
  const std::string folder = fmt::format("{}/medusa-{:016x}", temporary_root(), random_number());
  open_closed_streams();
  block_signals();
  process_tree tree;
  const pid_t supervisor = getpid();
  const pid_t worker = fork();
  if (worker < 0) fail_with_errno("fork");
  if (worker == 0) std::exit(work_in(folder, supervisor, work));

  const sigset_t signals = awaited_signals();
  int interruption = 0;
  int status = 0;
  while (waitpid(worker, &status, WNOHANG) == 0) {
    const int number = sigwaitinfo(&signals, nullptr);
    if (number < 0 || number == SIGCHLD) continue;
    interruption = number;
    kill(worker, stop_signal);
  }
  tree.stop();
  remove_folder(folder);
  if (status != 0 && interruption != 0) return end_by_signal(interruption);
  if (!WIFEXITED(status)) fail("its working process {}", ending_text(status));
  return WEXITSTATUS(status);
}

bool wait_for_stop_request(std::chrono::milliseconds time) {
  static const sigset_t signals = awaited_signals();
  timespec wait{time.count() / 1000, time.count() % 1000 * 1'000'000};
  int number = 0;
  // A child's end may stand before a request in the queue.
  while ((number = sigtimedwait(&signals, nullptr, &wait)) == SIGCHLD) wait = {};
  return number > 0;
}

void stop_if_asked(std::chrono::milliseconds wait) {
  if (wait_for_stop_request(wait)) fail("interrupted");
}

}  // namespace medusa::cli
