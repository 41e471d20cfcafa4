// Ranges of the host's address space that the driver has reserved, and gives out piece by piece.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>

namespace medusa::emulator {

// Takes addresses from the host: at the hint if they are free there, and otherwise anywhere.
[[nodiscard]] std::uint64_t reserve_host_addresses(std::uint64_t size, std::uint64_t alignment,
                                                   std::uint64_t hint);
// Takes exactly these addresses, or returns false. A sanitizer may be keeping them, for example.
[[nodiscard]] bool reserve_host_addresses_at(std::uint64_t begin, std::uint64_t size);

// An arena has a lock of its own, because the last user of pinned memory may not hold the driver's.
class arena {
 public:
  // The addresses must have been reserved. Until this call, the arena has none.
  void open(std::uint64_t begin, std::uint64_t end);
  [[nodiscard]] bool is_open() const { return end_ != 0; }
  [[nodiscard]] bool overlaps(std::uint64_t begin, std::uint64_t size) const {
    return begin < end_ && begin + size > begin_;
  }

  // Returns the lowest free address, or 0 if there is no room. Both round the size up to the alignment.
  [[nodiscard]] std::uint64_t take(std::uint64_t size, std::uint64_t alignment);
  void give_back(std::uint64_t begin, std::uint64_t size, std::uint64_t alignment);

 private:
  std::uint64_t begin_ = 0;
  std::uint64_t end_ = 0;
  std::mutex mutex_;
  std::map<std::uint64_t, std::uint64_t> gaps_;  // begin to end
};

}  // namespace medusa::emulator
