// A preloaded library that makes something go wrong at the Nth change to files under FAULT_FOLDER, counted
// over all processes. Each change adds a byte to the file FAULT_COUNTER. FAULT_AT is N, and FAULT is one of:
//   full      that change and all later ones fail with ENOSPC
//   once      only that one does
//   kill      the process that makes it is killed
//   kill-all  so is its parent, first
// With FAULT_NO_TMPFILE, there is no O_TMPFILE, as on NFS.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

bool is_watched(const char* path) {
  const char* folder = std::getenv("FAULT_FOLDER");
  return folder != nullptr && std::strncmp(path, folder, std::strlen(folder)) == 0;
}

bool is_watched(int number) {
  std::array<char, 64> link{};
  std::array<char, 4096> path{};
  std::snprintf(link.data(), link.size(), "/proc/self/fd/%d", number);
  return number > 2 && readlink(link.data(), path.data(), path.size() - 1) > 0 && is_watched(path.data());
}

long count_change() {
  const long counter =
      syscall(SYS_openat, AT_FDCWD, std::getenv("FAULT_COUNTER"), O_WRONLY | O_APPEND | O_CREAT, 0600);
  syscall(SYS_write, counter, ".", 1);
  const long count = syscall(SYS_lseek, counter, 0, SEEK_CUR);
  syscall(SYS_close, counter);
  return count;
}

bool fails(auto file) {
  if (!is_watched(file)) return false;
  const char* fault = std::getenv("FAULT");
  const long past = count_change() - std::strtol(std::getenv("FAULT_AT"), nullptr, 10);
  if (past < 0 || (past > 0 && std::strcmp(fault, "full") != 0)) return false;
  if (std::strcmp(fault, "kill-all") == 0) kill(getppid(), SIGKILL);
  if (std::strncmp(fault, "kill", 4) == 0) kill(getpid(), SIGKILL);
  errno = ENOSPC;
  return true;
}

}  // namespace

#define NEXT(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_NEXT, #name))
#pragma GCC visibility push(default)
extern "C" {

int open(const char* path, int flags, ...) {
  const bool is_nameless = (flags & O_TMPFILE) == O_TMPFILE;
  const bool creates = is_nameless || (flags & O_CREAT) != 0;
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = creates ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  if (is_nameless && std::getenv("FAULT_NO_TMPFILE") != nullptr) {
    errno = EOPNOTSUPP;
    return -1;
  }
  return creates && fails(path) ? -1 : NEXT(open)(path, flags, mode);
}

ssize_t write(int number, const void* bytes, size_t size) {
  return fails(number) ? -1 : NEXT(write)(number, bytes, size);
}

ssize_t pwrite(int number, const void* bytes, size_t size, off_t offset) {
  return fails(number) ? -1 : NEXT(pwrite)(number, bytes, size, offset);
}

int fsync(int number) { return fails(number) ? -1 : NEXT(fsync)(number); }
int mkdir(const char* path, mode_t mode) noexcept { return fails(path) ? -1 : NEXT(mkdir)(path, mode); }
int rename(const char* from, const char* to) noexcept { return fails(to) ? -1 : NEXT(rename)(from, to); }

int linkat(int from_folder, const char* from, int to_folder, const char* to, int flags) noexcept {
  return fails(to) ? -1 : NEXT(linkat)(from_folder, from, to_folder, to, flags);
}

}  // extern "C"
#pragma GCC visibility pop
