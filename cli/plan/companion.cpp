#include "cli/plan/companion.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <thread>
#include <vector>

#include "support/error.hpp"

namespace medusa::cli {
namespace {

// A pipe's reader would otherwise wait for this process too, and a mount could not be removed.
void let_go_of_everything() {
  std::vector<int> numbers;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored))
    numbers.push_back(std::stoi(entry.path().filename()));
  for (const int number : numbers) close(number);
  for (int number = 0; number <= STDERR_FILENO; ++number) open("/dev/null", O_RDWR);
  std::filesystem::current_path("/", ignored);
}

// A process that has ended keeps its id until its parent waits for it, and has no executable meanwhile.
bool is_running(pid_t process) {
  if (kill(process, 0) != 0 && errno == ESRCH) return false;
  char first = 0;
  return readlink(fmt::format("/proc/{}/exe", process).c_str(), &first, 1) > 0 || errno != ENOENT;
}

[[noreturn]] void work_and_exit(pid_t program, const std::function<void()>& work) {
  try {
    std::thread([program] {
      while (is_running(program)) std::this_thread::sleep_for(std::chrono::milliseconds(50));
      _exit(0);
    }).detach();
    work();
  } catch (const std::exception&) {
    _exit(1);
  }
  _exit(0);
}

// Whether an orphan would become this process's child, as it does in a container's first process.
bool adopts_orphans() {
  int is_subreaper = 0;
  prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper);
  return getpid() == 1 || is_subreaper != 0;
}

}  // namespace

// The work runs in a grandchild, which is an orphan once the child between has exited. Where the program
// would adopt that orphan, the child stays instead, asleep until the program ends. It is cloned without an
// exit signal, and wait(2) does not see such a child.
void start_companion(const char* name, const std::function<void()>& work) {
  const pid_t program = getpid();
  const bool stays = adopts_orphans();
  const auto child = static_cast<pid_t>(syscall(SYS_clone, 0L, nullptr, nullptr, nullptr, nullptr));
  if (child < 0) fail_with_errno("cannot start a process");
  if (child > 0) {
    while (!stays && waitpid(child, nullptr, static_cast<int>(__WCLONE)) < 0 && errno == EINTR) {
    }
    return;
  }
  prctl(PR_SET_NAME, name);
  setsid();  // whoever waits for the program's process group to empty must not wait for this too
  let_go_of_everything();
  const pid_t worker = fork();
  if (worker == 0) work_and_exit(program, work);
  if (!stays) _exit(0);
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, nullptr);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (worker > 0) waitpid(worker, nullptr, 0);
  while (getppid() == program) pause();
  _exit(0);
}

}  // namespace medusa::cli
