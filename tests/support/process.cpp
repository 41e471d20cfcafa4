#include "tests/support/process.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <stdexcept>
#include <thread>

namespace medusa::testing {
namespace {

std::vector<std::string> changed_environment(const environment& changes) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!changes.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : changes) {
    if (value) entries.push_back(name + "=" + *value);
  }
  return entries;
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

template <typename Condition>
bool becomes_true(int seconds, Condition holds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(seconds);
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const outcome& result) {
  return stream << "status " << result.status << "\n-- stdout\n" << result.out << "-- stderr\n" << result.err;
}

process::process(const command& arguments, const environment& changes) {
  command words = arguments;
  std::vector<std::string> variables = changed_environment(changes);
  const std::string out_path = folder_ / "out";
  const std::string err_path = folder_ / "err";

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, 1, out_path.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  posix_spawn_file_actions_addopen(&files, 2, err_path.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawnp(&id_, words.front().c_str(), &files, &attributes, pointers_to(words).data(),
                                 pointers_to(variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw std::runtime_error("cannot start " + words.front() + ": " + std::strerror(error));
}

process::~process() {
  if (ended_) return;
  kill(-id_, SIGKILL);
  waitpid(id_, nullptr, 0);
}

std::string process::out() const { return read_file(folder_ / "out"); }
std::string process::err() const { return read_file(folder_ / "err"); }

outcome process::wait(int seconds) {
  int status = 0;
  ended_ = becomes_true(seconds, [&] { return waitpid(id_, &status, WNOHANG) == id_; });
  if (!ended_) throw std::runtime_error("the program hangs; it printed:\n" + out() + err());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), out(), err()};
}

void process::wait_for_output(const std::string& text, int seconds) const {
  const auto printed = [&] { return (out() + err()).find(text) != std::string::npos; };
  const auto exited = [&] {
    siginfo_t info{};
    return waitid(P_PID, id_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
  };
  becomes_true(seconds, [&] { return printed() || exited(); });
  if (!printed()) throw std::runtime_error("never printed \"" + text + "\", only:\n" + out() + err());
}

outcome run(const command& arguments, const environment& changes) {
  return process(arguments, changes).wait();
}

command operator+(command first, const command& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

bool on_emulator() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return driver != nullptr && dlsym(driver, "medusa_emulator_call_count") != nullptr;
}

}  // namespace medusa::testing
