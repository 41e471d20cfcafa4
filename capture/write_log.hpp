// Logs the copies and fills that a stage's thread makes. A restore repeats each in one of three ways:
//
//   - Most are "written" memory, which is saved as the bytes that it holds at the stage's end.
//   - A "copy" goes from one earlier buffer, which the stage has not written, to another. A restore makes the
//     copy again, since the source may hold something else in that start.
//   - A "clone" goes from such a buffer into a global or the stage's own memory. A restore makes it again
//   too,
//     unless a kernel has changed the source or the target by the stage's end.
//
// Written memory may also hold bytes that came from earlier memory. They would be stale in a start where that
// memory holds something else. So the log follows each byte back to its "origin", through any chain of
// copies.
#pragma once

#include "capture/copy_map.hpp"
#include "capture/observations.hpp"

namespace medusa {

// A box of bytes, as copies and fills describe them.
struct written_box {
  std::uint64_t address = 0;
  std::uint64_t width = 0;
  std::uint64_t height = 1;
  std::uint64_t pitch = 0;
  std::uint64_t depth = 1;
  std::uint64_t slice_pitch = 0;
  std::uint64_t source = 0;  // 0 for a fill
  std::uint64_t source_pitch = 0;
  std::uint64_t source_slice_pitch = 0;
};

class write_log {
 public:
  write_log(process_state& process, const observations& seen, std::uint32_t stage_id)
      : process_(process), seen_(seen), stage_id_(stage_id) {}

  void add(written_box box);
  // Call when the stage frees this memory, or overwrites it.
  void forget_copies_into(range addresses);

  // Returns what the stage wrote outside its own allocations, apart from the targets of `copies`.
  [[nodiscard]] std::vector<range> written() const { return written_.all(); }
  // Returns the copies in their order. A copy into scratch is left out, unless a later copy reads it.
  [[nodiscard]] std::vector<logged_copy> copies() const;
  // Returns the clones whose sources the stage has not written.
  [[nodiscard]] std::vector<logged_copy> clones() const;

  // Returns the parts of these addresses whose bytes came from what earlier memory held before the stage
  // wrote to it. A kernel may have changed them since, and then its result may still depend on them.
  [[nodiscard]] std::vector<logged_copy> origins_of(range addresses) const {
    return origins_.into(addresses);
  }
  // Returns the parts of these earlier addresses that the stage has not written.
  [[nodiscard]] std::vector<range> not_overwritten(range addresses) const {
    return overwritten_.outside(addresses);
  }

 private:
  enum class owner { host, stage, earlier };  // pageable memory is the host's

  [[nodiscard]] owner owner_of(std::uint64_t address) const;
  [[nodiscard]] bool is_stage_memory(std::uint64_t address) const;
  [[nodiscard]] bool is_earlier_device_memory(range addresses) const;
  [[nodiscard]] bool is_steady_source(range addresses) const;
  [[nodiscard]] std::vector<logged_copy> trace(const logged_copy& copy) const;
  void add_row(range written, std::uint64_t source);

  process_state& process_;
  const observations& seen_;
  std::uint32_t stage_id_;
  range_set written_;
  range_set overwritten_;  // `written_` and the targets of `copies_`
  std::vector<logged_copy> copies_;
  copy_map clones_;
  copy_map origins_;
  std::uint64_t rows_ = 0;
};

}  // namespace medusa
