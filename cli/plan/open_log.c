// libmedusa-files.so, which `medusa capture` preloads to learn which files a start opens. `medusa run` never
// loads it.
//
// For each regular file that a process opens, it appends one entry to the file "opened" in the start's folder
// of journals: 'r' or 'w', the file's path, and a zero byte. It uses plain system calls, takes no lock,
// allocates nothing and keeps no descriptor, so it is safe wherever open(2) is.

#undef _FORTIFY_SOURCE  // the fortified headers define `open` themselves
#undef _FILE_OFFSET_BITS
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static char log_path[PATH_MAX];

// Passing the limit on the size of files would raise SIGXFSZ. The margin is for other processes' entries.
static bool has_room(long log) {
  struct rlimit limit;
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 &&
         (rlim_t)syscall(SYS_lseek, log, 0L, SEEK_END) + (1 << 20) < limit.rlim_cur;
}

static void append_entry(int opened, bool only_reads) {
  struct stat status;
  // The files of /proc have the size 0.
  if (syscall(SYS_fstat, opened, &status) != 0 || !S_ISREG(status.st_mode) ||
      (only_reads && status.st_size == 0))
    return;
  char link[32] = "/proc/self/fd/";
  char* digit = link + strlen(link);
  for (int rest = opened; rest >= 10; rest /= 10) ++digit;
  for (int rest = opened; *digit != '/'; rest /= 10) *digit-- = (char)('0' + rest % 10);
  char entry[PATH_MAX + 2];
  const long length = syscall(SYS_readlinkat, AT_FDCWD, link, entry + 1, (size_t)PATH_MAX);
  const long log = length > 0 ? syscall(SYS_openat, AT_FDCWD, log_path, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
  if (log < 0) return;
  entry[0] = only_reads ? 'r' : 'w';
  entry[length + 1] = 0;
  if (has_room(log)) syscall(SYS_write, log, entry, length + 2);
  syscall(SYS_close, log);
}

static int noted(int opened, int flags) {
  const int saved = errno;
  if (opened >= 0 && log_path[0] != 0 && (flags & O_PATH) == 0)
    append_entry(opened, (flags & O_ACCMODE) == O_RDONLY);
  errno = saved;
  return opened;
}

static FILE* noted_stream(FILE* opened, const char* mode) {
  if (opened != NULL) noted(fileno(opened), mode[0] == 'r' && strchr(mode, '+') == NULL ? O_RDONLY : O_RDWR);
  return opened;
}

// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-reserved-identifier)

// The function that each hook stands in front of is looked up as this library loads, or at its first call if
// another library's constructor comes earlier.
#define HOOK(result, name, ...)                                                 \
  __attribute__((visibility("default"))) result name(__VA_ARGS__);              \
  static __typeof__(name)* next_##name(void) {                                  \
    static _Atomic(void*) next;                                                 \
    if (next == NULL) next = dlsym(RTLD_NEXT, #name);                           \
    return (__typeof__(name)*)next;                                             \
  }                                                                             \
  __attribute__((constructor)) static void find_##name(void) { next_##name(); } \
  result name(__VA_ARGS__)

#define READ_MODE()                                                                                     \
  va_list rest;                                                                                         \
  va_start(rest, flags);                                                                                \
  const mode_t mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0; \
  va_end(rest)

// The names that end in _2 are those that fortified programs call.
#define HOOKS(width)                                                        \
  HOOK(int, open##width, const char* path, int flags, ...) {                \
    READ_MODE();                                                            \
    return noted(next_open##width()(path, flags, mode), flags);             \
  }                                                                         \
  HOOK(int, openat##width, int folder, const char* path, int flags, ...) {  \
    READ_MODE();                                                            \
    return noted(next_openat##width()(folder, path, flags, mode), flags);   \
  }                                                                         \
  HOOK(int, __open##width##_2, const char* path, int flags) {               \
    return noted(next___open##width##_2()(path, flags), flags);             \
  }                                                                         \
  HOOK(int, __openat##width##_2, int folder, const char* path, int flags) { \
    return noted(next___openat##width##_2()(folder, path, flags), flags);   \
  }                                                                         \
  HOOK(FILE*, fopen##width, const char* path, const char* mode) {           \
    return noted_stream(next_fopen##width()(path, mode), mode);             \
  }

HOOKS()
HOOKS(64)

// NOLINTEND(bugprone-macro-parentheses,bugprone-reserved-identifier)

__attribute__((constructor)) static void find_log(void) {
  const char* folder = getenv("MEDUSA_JOURNAL");
  if (folder == NULL || snprintf(log_path, sizeof log_path, "%s/opened", folder) >= (int)sizeof log_path)
    log_path[0] = 0;
}
