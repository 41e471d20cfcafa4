// Finds the pointers in what a stage saves.
//
// Bytes are opaque, so any word may be one. A word in the fixed range stays as it is, and makes its
// allocation a dependency. One in a module's global is patched. One in other memory that the program has
// obtained from the driver would be wrong in a later start, so it throws `unsaveable`. All other words are
// left alone: real arguments are full of padding that looks like host pointers.
//
// The driver also admits to memory of its own, from 0x200000000 on, and ordinary numbers spell those
// addresses: a 2 after four zero bytes does. So the driver's word alone counts only for high addresses.
#pragma once

#include <algorithm>
#include <array>
#include <functional>

#include "capture/stage_tables.hpp"

namespace medusa {

// Says what holds the pointer. It is called only when that is needed.
using describer = std::function<std::string()>;

struct buffer_use {
  allocation buffer;
  std::string graph_user;             // the first graph node that uses it, if any does
  std::set<std::uint64_t> addresses;  // kept for reservations only
};

struct scanned_contents {
  std::vector<patch> patches;
  std::uint64_t undecided = 0;  // how many of the last bytes, at most 7, may begin a pointer that goes on
  std::string objection;        // what is wrong with an unaligned pointer; for an aligned one the scan throws
};

class pointer_finder {
 public:
  pointer_finder(process_state& process, observations& seen, stage_tables& tables)
      : process_(process), seen_(seen), tables_(tables) {}

  // Call before each use, since memory comes and goes.
  void refresh();

  // These zero the words that they patch. A packed struct can hold a pointer at any offset.
  [[nodiscard]] std::vector<patch> scan(std::string& bytes);
  // No pointer spans two parameters.
  [[nodiscard]] std::vector<patch> scan_arguments(std::string& bytes, const std::vector<parameter>& layout,
                                                  const describer& graph_user);
  // The `part` of the bytes is what memory holds from `address` on.
  [[nodiscard]] scanned_contents scan_contents(std::string& bytes, range part, std::uint64_t address);
  // For what is known to be a pointer, and so may not point into pageable or freed memory.
  [[nodiscard]] place resolve(std::uint64_t address, const describer& graph_user = {});
  // The GPU whose memory this is, if that is known.
  [[nodiscard]] std::optional<std::uint32_t> device_at(std::uint64_t address) const;
  [[nodiscard]] bool is_freed(std::uint64_t address) const;
  // "managed memory" and so on, or nothing if the driver does not know the address.
  [[nodiscard]] std::optional<std::string> driver_memory_at(std::uint64_t address);

  void use(const allocation& buffer, std::uint64_t address, const describer& graph_user = {});
  [[nodiscard]] const std::map<std::uint64_t, buffer_use>& uses() const { return uses_; }  // by serial
  // The addresses of all those uses, in no order, and some more than once.
  [[nodiscard]] const std::vector<std::uint64_t>& pointed_at() const { return pointed_at_; }

 private:
  // Remembers addresses other than 0, and forgets one when another needs its place. It starts small, since a
  // small stage would spend longer in clearing a large table than in using it.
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
    std::array<std::uint64_t, 1 << most_bits> places_;  // of which only those in use are set
  };

  void scan_part(std::string& bytes, range part, std::vector<patch>& patches, const describer& graph_user);
  // Whether the word at `offset` is a pointer.
  bool examine(std::string& bytes, std::uint64_t offset, std::vector<patch>& patches,
               const describer& graph_user);
  [[nodiscard]] const allocation* holder(std::uint64_t address) const;
  [[nodiscard]] std::optional<place> outside_range(std::uint64_t address, bool is_pointer);
  [[nodiscard]] std::optional<std::string> obtained_memory_at(std::uint64_t address) const;

  process_state& process_;
  observations& seen_;
  stage_tables& tables_;
  range fixed_;
  std::shared_ptr<const memory_snapshot> memory_;
  recent_addresses harmless_;
  recent_addresses used_by_graphs_;  // `uses_` has all there is to say of these
  std::map<std::uint64_t, buffer_use> uses_;
  std::vector<std::uint64_t> pointed_at_;
};

}  // namespace medusa
