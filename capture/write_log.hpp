// The copies and fills that a stage's thread made into memory that was there before the stage.
//
// Most are saved as the bytes that they cover hold at the stage's end. A copy from an earlier buffer that
// the stage had not written is made again instead, since that buffer may hold something else next time.
// So is such a copy into a global or the stage's own memory, if nothing has changed it by the end.
#pragma once

#include "runtime/process.hpp"

namespace medusa {

// A box of bytes, as copies and fills describe them.
struct written_box {
  std::uint64_t address = 0;
  std::uint64_t width = 0;
  std::uint64_t height = 1;
  std::uint64_t pitch = 0;
  std::uint64_t depth = 1;
  std::uint64_t slice_pitch = 0;
  std::uint64_t source = 0;  // of a copy
  std::uint64_t source_pitch = 0;
  std::uint64_t source_slice_pitch = 0;
};

struct logged_copy {
  range from;
  std::uint64_t to = 0;
};

class write_log {
 public:
  write_log(process_state& process, std::uint32_t scope) : process_(process), scope_(scope) {}

  void add(const written_box& box);
  // The stage frees this, or writes it anew.
  void forget_clones_in(range addresses);

  [[nodiscard]] std::vector<range> written() const { return written_.all(); }
  // Those whose result matters, in order.
  [[nodiscard]] std::vector<logged_copy> copies() const;
  // The copies into globals and the stage's memory whose sources the stage has left alone.
  [[nodiscard]] std::vector<logged_copy> clones() const;

 private:
  [[nodiscard]] bool is_stage_memory(std::uint64_t address) const;
  [[nodiscard]] bool is_earlier_device_memory(range addresses) const;
  [[nodiscard]] bool is_steady_source(range addresses) const;
  void add_row(range written, std::uint64_t source);

  process_state& process_;
  std::uint32_t scope_;
  range_set written_;
  std::vector<logged_copy> copies_;
  std::map<std::uint64_t, logged_copy> clones_;  // by the end of their targets, which do not overlap
  std::uint64_t rows_ = 0;
};

}  // namespace medusa
