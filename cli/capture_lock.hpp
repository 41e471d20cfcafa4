// The lock that lets one of many `medusa capture --if-missing` do the work while the others wait.
//
// It is a flock on a hidden file beside the archives, which is named after the GPUs and the command. The
// kernel, or an NFS server, releases it when its holder dies, so no clock is trusted. The lock only saves
// work: without it several captures run, and each still publishes a whole archive.
#pragma once

#include "cli/destination.hpp"
#include "cli/fits.hpp"

namespace medusa::cli {

// For use under supervise().
class capture_lock {
 public:
  capture_lock() = default;
  ~capture_lock() { release(); }
  capture_lock(const capture_lock&) = delete;
  capture_lock& operator=(const capture_lock&) = delete;

  // Waits for the lock. It returns without it if the volume has no locks, or if the command is one of an
  // engine's several hosts, since those must all start together.
  void acquire(const options& chosen, const local_gpus& gpus);
  void release();
  [[nodiscard]] bool is_held() const { return static_cast<bool>(held_); }

 private:
  std::string path_;
  descriptor held_;
};

}  // namespace medusa::cli
