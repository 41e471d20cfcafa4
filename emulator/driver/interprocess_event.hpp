// The state of an interprocess event, which lies in memory that all its processes share.
#pragma once

#include "emulator/driver/physical_memory.hpp"
#include "emulator/driver/stream.hpp"

namespace medusa::emulator {

// Each record of the event, in any process, takes the next number. A wait is for the newest record at the
// time of its call, as it is for any event.
class interprocess_event {
 public:
  // Makes a new event, in the device's memory.
  explicit interprocess_event(CUdevice device);
  // Opens another process's event.
  explicit interprocess_event(std::shared_ptr<physical_memory> exported);

  [[nodiscard]] const physical_memory& memory() const { return *memory_; }

  // Makes this milestone, which must not have been reached yet, the newest record.
  void record(const shared_milestone& own);
  // Returns a milestone of this process that stands for the newest record, or null if there has been none.
  [[nodiscard]] shared_milestone newest_record();

  void note_destroyed();
  // Fails if the exporter has destroyed the event. NVIDIA leaves the use of such an event undefined.
  void check() const;

 private:
  std::shared_ptr<physical_memory> memory_;
  bool is_imported_;
  std::uint64_t known_number_ = 0;
  shared_milestone known_;  // stands for the record with that number
};

}  // namespace medusa::emulator
