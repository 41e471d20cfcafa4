// Makes one file behave as if it lay on slow storage, for every process that preloads this library.
//
// SLOW_FILE names the file, and SLOW_SPEED gives the storage's bytes a second. SLOW_STATE names a file of
// zeros, through which the processes share the simulated device and its page cache. The device serves one
// block at a time, in the order of the requests. A block is slow only the first time that anyone reads it.

#undef _FORTIFY_SOURCE
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define NEXT(name) ((__typeof__(name)*)dlsym(RTLD_NEXT, #name))

enum { block_bytes = 1 << 20, second = 1000000000 };

// The times are nanoseconds of the monotonic clock.
static struct device {
  atomic_flag is_locked;
  int64_t busy_until;
  int64_t arrival[];  // for each block; 0 until it is requested
}* device;
static struct stat slow;
static int64_t block_time;

__attribute__((constructor)) static void attach(void) {
  const char* path = getenv("SLOW_FILE");
  const char* speed = getenv("SLOW_SPEED");
  const char* state = getenv("SLOW_STATE");
  if (path == NULL || speed == NULL || state == NULL || stat(path, &slow) != 0) abort();
  block_time = (int64_t)((double)block_bytes * second / strtod(speed, NULL));
  const int shared = open(state, O_RDWR);
  device = mmap(NULL, sizeof *device + (slow.st_size / block_bytes + 1) * sizeof(int64_t),
                PROT_READ | PROT_WRITE, MAP_SHARED, shared, 0);
  if (device == MAP_FAILED) abort();
  close(shared);
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * second + time.tv_nsec;
}

static bool is_slow(int in) {
  struct stat status;
  return device != NULL && fstat(in, &status) == 0 && status.st_dev == slow.st_dev &&
         status.st_ino == slow.st_ino;
}

static void wait_for(off_t offset, size_t size) {
  const off_t end = offset + (off_t)size < slow.st_size ? offset + (off_t)size : slow.st_size;
  int64_t last = 0;
  while (atomic_flag_test_and_set(&device->is_locked)) sched_yield();
  if (device->busy_until < now()) device->busy_until = now();
  for (off_t block = offset / block_bytes; block * block_bytes < end; ++block) {
    if (device->arrival[block] == 0) device->arrival[block] = device->busy_until += block_time;
    if (device->arrival[block] > last) last = device->arrival[block];
  }
  atomic_flag_clear(&device->is_locked);
  const struct timespec until = {last / second, last % second};
  while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) {
  }
}

EXPORT ssize_t read(int in, void* bytes, size_t size) {
  if (is_slow(in)) wait_for(lseek(in, 0, SEEK_CUR), size);
  return NEXT(read)(in, bytes, size);
}

EXPORT ssize_t sendfile(int out, int in, off_t* offset, size_t size) {
  if (is_slow(in)) wait_for(*offset, size);
  return NEXT(sendfile)(out, in, offset, size);
}

// Medusa asks with RWF_NOWAIT whether a byte is cached.
EXPORT ssize_t preadv2(int in, const struct iovec* parts, int count, off_t offset, int flags) {
  if (is_slow(in) && offset < slow.st_size) {
    const int64_t arrival = device->arrival[offset / block_bytes];
    if ((flags & RWF_NOWAIT) != 0 && (arrival == 0 || arrival > now())) {
      errno = EAGAIN;
      return -1;
    }
    wait_for(offset, parts[0].iov_len);
  }
  return NEXT(preadv2)(in, parts, count, offset, flags);
}
