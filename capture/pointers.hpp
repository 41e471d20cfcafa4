// Finds the pointers in what a stage saves.
//
// The bytes are opaque, so any 8-byte word may be a pointer. What a word points at decides what happens:
//
//   - An allocation in the fixed range: the word is saved as it is, and the allocation becomes a dependency.
//   - A module's global: the word is patched at restore, since globals move between starts.
//   - Other memory that the program has obtained from the driver: the word would be wrong in a later start,
//   so
//     the scan throws `unsaveable`.
//   - Anything else: the word is left alone. Real arguments are full of padding that looks like host
//   pointers.
//
// The driver also reports memory of its own, from 0x200000000 on, and ordinary numbers spell those addresses:
// a 2 after four zero bytes does. So memory that only the driver knows of counts only at high addresses.
#pragma once

#include <algorithm>
#include <array>
#include <functional>

#include "capture/stage_tables.hpp"

namespace medusa {

// Names the graph node that holds a pointer, for messages. It is called only when the name is needed.
using describer = std::function<std::string()>;

struct buffer_use {
  allocation buffer;
  std::string graph_user;             // the first graph node that uses it, if any does
  std::set<std::uint64_t> addresses;  // kept for reservations only
};

struct scanned_contents {
  std::vector<patch> patches;
  std::uint64_t undecided = 0;  // how many of the last bytes, at most 7, may begin a pointer that goes on
  std::string objection;  // why an unaligned pointer cannot be saved; for an aligned one the scan throws
};

class pointer_finder {
 public:
  pointer_finder(process_state& process, observations& seen, stage_tables& tables);
  ~pointer_finder();

  // Clears the caches below. Call it before each graph, value or set of contents, since memory comes and
  // goes.
  void refresh();

  // The three scans zero the words that they patch. They look at every offset, since a packed struct can hold
  // a pointer anywhere.
  [[nodiscard]] std::vector<patch> scan_value(std::string& bytes);
  // No pointer spans two parameters.
  [[nodiscard]] std::vector<patch> scan_arguments(std::string& bytes, const std::vector<parameter>& layout,
                                                  const describer& graph_user);
  // The `part` of the bytes is what memory holds from `address` on.
  [[nodiscard]] scanned_contents scan_contents(std::string& bytes, range part, std::uint64_t address);
  // Takes an address that is known to be a pointer. Throws if it points into pageable or freed memory.
  [[nodiscard]] place resolve(std::uint64_t address, const describer& graph_user = {});
  // Returns the GPU whose memory this is, if that is known.
  [[nodiscard]] std::optional<std::uint32_t> device_at(std::uint64_t address) const;
  // Whether the address is in the fixed range, and in no live allocation.
  [[nodiscard]] bool is_freed(std::uint64_t address) const;
  // Asks the driver. Returns "managed memory" and so on, or nothing if the driver does not know the address.
  [[nodiscard]] std::optional<std::string> driver_memory_at(std::uint64_t address);

  // Notes that the stage needs `buffer`, because something points at `address` in it.
  void use(const allocation& buffer, std::uint64_t address, const describer& graph_user = {});
  [[nodiscard]] const std::map<std::uint64_t, buffer_use>& uses() const { return uses_; }  // by serial
  // The addresses of all uses, in no order. An address may repeat.
  [[nodiscard]] const std::vector<std::uint64_t>& pointed_at() const { return pointed_at_; }

 private:
  class mapped_filter;

  // A direct-mapped cache of addresses other than 0. The table starts small, since a small stage would spend
  // longer in clearing a large table than in using it.
  class recent_addresses {
   public:
    recent_addresses() { std::fill_n(places_.begin(), 1 << bits_, 0); }

    [[nodiscard]] bool contains(std::uint64_t address) const {
      return address != 0 && places_[place_of(address)] == address;
    }
    void insert(std::uint64_t address);
    void clear();

   private:
    static constexpr int least_bits = 9;
    static constexpr int most_bits = 12;

    [[nodiscard]] std::size_t place_of(std::uint64_t address) const {
      return address * 0x9E3779B97F4A7C15 >> (64 - bits_);
    }

    int bits_ = least_bits;
    std::size_t inserted_ = 0;
    std::array<std::uint64_t, 1 << most_bits> places_;  // only the first 2^bits_ are initialised
  };

  // A quick test for the words of values and contents, of which there may be millions.
  [[nodiscard]] bool may_be_pointer(std::uint64_t word);
  // Returns whether the word at `offset` is a pointer, and notes its use or patch if so.
  bool examine(std::string& bytes, std::uint64_t offset, std::vector<patch>& patches,
               const describer& graph_user);
  [[nodiscard]] std::optional<allocation> holder(std::uint64_t address) const;
  [[nodiscard]] std::optional<place> outside_range(std::uint64_t address, bool is_pointer);
  [[nodiscard]] std::optional<std::string> obtained_memory_at(std::uint64_t address) const;

  process_state& process_;
  observations& seen_;
  stage_tables& tables_;
  range fixed_;
  std::uint64_t unfiltered_words_ = 0;
  std::unique_ptr<const mapped_filter> mapped_;
  recent_addresses harmless_;        // words that are known to be no pointers
  recent_addresses used_by_graphs_;  // pointers that `uses_` has already, with their graph nodes
  std::map<std::uint64_t, buffer_use> uses_;
  std::vector<std::uint64_t> pointed_at_;
};

}  // namespace medusa
