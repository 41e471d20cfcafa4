// The kernel's number for a thread.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

namespace medusa {

// The wheels support glibc 2.28, which has no gettid().
[[nodiscard]] inline pid_t this_thread_id() noexcept { return static_cast<pid_t>(syscall(SYS_gettid)); }

}  // namespace medusa
