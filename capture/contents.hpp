// Saves what memory holds at the end of a stage, each byte once, in pieces of bounded size.
#pragma once

#include "capture/pointers.hpp"

namespace medusa {

// Takes a reason for which the stage has to run at every start, although it can be saved.
using objector = std::function<void(const std::string&)>;

class contents_saver {
 public:
  contents_saver(device_table& devices, pointer_finder& pointers, chunk_sink& chunks, stage_record& record,
                 const objector& object)
      : devices_(devices), pointers_(pointers), chunks_(chunks), record_(record), object_(object) {}

  // `earlier` is for memory that a miss must put back. These two throw `unsaveable` past a limit.
  void save(range addresses, place start, std::uint32_t device, bool earlier);
  void count_earlier(std::uint64_t bytes);
  // For what a restore writes in another way.
  void leave_out(range addresses) { done_.add(addresses); }
  void flush();
  // The memory whose bytes have been saved.
  [[nodiscard]] std::vector<range> saved() const { return saved_.all(); }

 private:
  void save_all(range addresses, place start, std::uint32_t device, bool earlier);
  void begin_next_piece();

  device_table& devices_;
  pointer_finder& pointers_;
  chunk_sink& chunks_;
  stage_record& record_;
  const objector& object_;
  range_set done_;
  range_set saved_;
  contents_record piece_;
  std::string piece_bytes_;
  range undecided_;  // the last bytes that were saved, which may begin a pointer
  std::uint64_t saved_bytes_ = 0;
  std::uint64_t earlier_bytes_ = 0;
};

}  // namespace medusa
