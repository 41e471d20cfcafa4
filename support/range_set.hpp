#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace medusa {

struct range {
  std::uint64_t address = 0;
  std::uint64_t size = 0;

  bool operator==(const range&) const = default;
  [[nodiscard]] std::uint64_t end() const { return address + size; }
  [[nodiscard]] bool holds(std::uint64_t other) const { return other - address < size; }
  [[nodiscard]] bool holds(const range& other) const {
    return other.address - address <= size && other.size <= end() - other.address;
  }
};

[[nodiscard]] constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t step) {
  return (value + step - 1) / step * step;
}

// A set of addresses, kept as ranges that neither overlap nor touch.
class range_set {
 public:
  void add(range added);
  void remove(range removed);

  [[nodiscard]] bool covers(range wanted) const { return outside(wanted).empty(); }
  // The parts of `window` that are, or are not, in the set.
  [[nodiscard]] std::vector<range> inside(range window) const;
  [[nodiscard]] std::vector<range> outside(range window) const;
  [[nodiscard]] std::vector<range> all() const;
  // Returns the longest range of the set that holds `address`, or an empty range if the set lacks it.
  [[nodiscard]] range run_at(std::uint64_t address) const;
  // The lowest aligned address that `size` bytes of the set follow, or 0 if there is none.
  // The bytes cross no multiple of `boundary`, unless that is 0. The search skips ranges that end before
  // `from`.
  [[nodiscard]] std::uint64_t first_fit(std::uint64_t size, std::uint64_t alignment,
                                        std::uint64_t boundary = 0, std::uint64_t from = 0) const;

 private:
  std::map<std::uint64_t, std::uint64_t> ends_;  // by start
};

}  // namespace medusa
