// Tells pointers from numbers, for words that point into nothing that Medusa keeps track of.
#pragma once

#include <optional>
#include <unordered_map>

#include "support/range_set.hpp"

namespace medusa {

// Two small numbers side by side rarely spell an address as high as this. They often spell a lower one, and
// the driver keeps memory of its own from 0x200000000 on, which is a 2 after four zero bytes.
inline constexpr std::uint64_t first_high_address = 1ULL << 40;

// The lines of the process's memory map, sorted by address. With unified addressing they include device
// memory, which the driver maps without access rights.
[[nodiscard]] std::vector<range> host_mappings();

// A prober caches what it finds, so use a new one after memory may have come or gone.
class address_prober {
 public:
  // Whether the word is a high address at which something is mapped. Many numbers fall into a mapping of a
  // terabyte or more, so only the parts of such a mapping that are in use count.
  [[nodiscard]] bool is_mapped(std::uint64_t word);
  // The same, except that the host must be able to read the memory, or the driver must know it.
  [[nodiscard]] bool is_usable(std::uint64_t word);

 private:
  // Returns the size of the mapping that holds the address, or 0 if there is none.
  [[nodiscard]] std::uint64_t mapping_size_at(std::uint64_t address);

  std::uint64_t questions_ = 0;
  std::optional<std::vector<range>> mappings_;  // read when it is first needed
  std::unordered_map<std::uint64_t, bool> readable_pages_;
};

}  // namespace medusa
