// Reads, writes and copies many separate rows of memory in few driver calls.
//
// One 2D fill or copy of the program's can leave a stage with a million rows. Rows that repeat at a constant
// pitch become 2D copies again, and the GPU is waited for once, after the last. Like device_table::copy, the
// functions here block until they are done, and do not wait for the program's streams.
#pragma once

#include <span>

#include "runtime/process.hpp"

namespace medusa {

// Consecutive bytes of one allocation or global.
struct memory_row {
  range addresses;
  std::uint32_t device = 0;  // a GPU that may read and write the row
  std::uint64_t holder = 0;  // the address of the allocation or global; no 2D copy spans two of them
};

struct row_copy {
  memory_row to;
  memory_row from;  // of the same size
};

// Makes rows of addresses in the fixed range. It looks up each allocation or mapping once for as long as
// consecutive rows lie in it, so use a new one after memory has been freed.
class row_locator {
 public:
  explicit row_locator(process_state& process) : process_(process) {}

  // Throws if no buffer is there, or if no GPU has access to it.
  [[nodiscard]] memory_row operator()(range addresses);

 private:
  process_state& process_;
  memory_row last_;  // the whole allocation or mapping
};

// Returns the rows' bytes, one row after another.
[[nodiscard]] std::string read_rows(device_table& devices, std::span<const memory_row> rows);
// `bytes` is laid out as read_rows returns it. Rows that overlap must get the same bytes.
void write_rows(device_table& devices, std::span<const memory_row> rows, std::string_view bytes);
// The result is that of making the copies one by one, in their order.
void copy_rows(device_table& devices, std::span<const row_copy> copies);
// Tells for each copy whether its source and its target hold the same bytes. It needs bounded host memory.
[[nodiscard]] std::vector<bool> compare_rows(device_table& devices, std::span<const row_copy> copies);

}  // namespace medusa
