// Notes what the program's other threads do on the GPU while stages are recorded. Safe on several threads.
//
// A thread that was there when the open stage began is a bystander, such as a loader of weights. A thread
// that starts during the stage is taken to work for the stage.
#pragma once

#include <sys/types.h>

#include <mutex>
#include <set>

#include "support/range_set.hpp"

namespace medusa {

class other_threads {
 public:
  // Call these two on the stage's thread.
  void begin_stage();
  void end_stage();

  // The calling thread has made a context current.
  void note_context();
  // The calling thread, which has no stage open, has copied to this memory or filled it.
  void note_write(range written);

  // Returns the memory that bystanders have copied to or filled since the first stage began.
  [[nodiscard]] range_set written_by_bystanders() const;
  // Whether a bystander may have launched kernels during the stage. Launches are not hooked, so any
  // bystander with a context may have.
  [[nodiscard]] bool may_launch_kernels() const;

 private:
  mutable std::mutex mutex_;
  pid_t stage_thread_ = 0;  // of the open stage, or else of the last one
  bool is_stage_open_ = false;
  std::set<pid_t> bystanders_;
  std::set<pid_t> with_context_;
  range_set written_;
};

}  // namespace medusa
