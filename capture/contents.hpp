// Saves the bytes that memory holds at the end of a stage. Each byte is saved once, and is scanned for
// pointers. The bytes are stored in pieces of bounded size, so the host needs little memory for them.
#pragma once

#include "capture/pointers.hpp"
#include "runtime/rows.hpp"

namespace medusa {

// Receives an objection: a reason why the stage has to run at every start, although it can be saved.
using objector = std::function<void(const std::string&)>;

struct row_to_save {
  memory_row row;
  place start;  // where a restore finds the row
};

class contents_saver {
 public:
  contents_saver(device_table& devices, pointer_finder& pointers, chunk_sink& chunks, stage_record& record,
                 const objector& object)
      : devices_(devices), pointers_(pointers), chunks_(chunks), record_(record), object_(object) {}

  // `earlier` says that the memory existed before the stage, so that a restore must be able to undo its
  // writes. Throws `unsaveable` if the stage saves too much.
  void save(const std::vector<row_to_save>& rows, bool earlier);
  // Counts earlier memory that a restore overwrites. Throws `unsaveable` if there is too much of it.
  void count_earlier(std::uint64_t bytes);
  // Keeps `save` from saving these addresses, because a restore writes them in another way.
  void leave_out(range addresses) { done_.add(addresses); }
  // Stores the last piece.
  void flush();
  // Returns the memory whose bytes have been saved.
  [[nodiscard]] std::vector<range> saved() const { return saved_.all(); }

 private:
  // Rows that are read from the GPU together. Long rows are cut into several.
  struct batch {
    struct origin {
      place start;
      range uncut;  // for messages
    };
    std::vector<memory_row> rows;
    std::vector<origin> origins;  // one for each row
    std::uint64_t bytes = 0;
  };

  void count(std::uint64_t bytes, bool earlier);
  void save_batch(const batch& waiting, bool earlier);
  void append(range addresses, const batch::origin& origin, std::string_view bytes, bool earlier);
  void begin_next_piece();

  device_table& devices_;
  pointer_finder& pointers_;
  chunk_sink& chunks_;
  stage_record& record_;
  const objector& object_;
  range_set done_;  // saved or left out
  range_set saved_;
  contents_record piece_;
  std::string piece_bytes_;
  range undecided_;  // the last bytes that were saved, which may begin a pointer
  std::uint64_t saved_bytes_ = 0;
  std::uint64_t earlier_bytes_ = 0;
};

}  // namespace medusa
