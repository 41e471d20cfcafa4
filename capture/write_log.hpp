// The copies and fills that a stage's thread made.
//
// Most are saved as the bytes that they cover hold at the stage's end. A copy from an earlier buffer that
// the stage had not written is made again instead, since that buffer may hold something else next time.
// So is such a copy into a global or the stage's own memory, if nothing has changed it by the end.
//
// The other copies from earlier memory would go stale in a start where that memory holds something else. So
// the log also follows each byte back to its origin, through any chain of copies.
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
  std::uint64_t source = 0;  // of a copy
  std::uint64_t source_pitch = 0;
  std::uint64_t source_slice_pitch = 0;
};

class write_log {
 public:
  write_log(process_state& process, const observations& seen, std::uint32_t stage_id)
      : process_(process), seen_(seen), stage_id_(stage_id) {}

  void add(written_box box);
  // The stage frees this, or writes it anew.
  void forget_copies_into(range addresses);

  // What it wrote outside its own allocations, less the targets of `copies`.
  [[nodiscard]] std::vector<range> written() const { return written_.all(); }
  // Those whose result matters, in order.
  [[nodiscard]] std::vector<logged_copy> copies() const;
  // The copies into globals and the stage's memory whose sources the stage has left alone.
  [[nodiscard]] std::vector<logged_copy> clones() const;

  // The parts of these addresses whose bytes came from what earlier memory held before the stage wrote to it.
  // A kernel may have changed them since, and then its result may still depend on them.
  [[nodiscard]] std::vector<logged_copy> origins_of(range addresses) const {
    return origins_.into(addresses);
  }
  // The parts of these earlier addresses that the stage has not written.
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
  range_set overwritten_;  // the same, with the targets of `copies_`
  std::vector<logged_copy> copies_;
  copy_map clones_;
  copy_map origins_;
  std::uint64_t rows_ = 0;
};

}  // namespace medusa
