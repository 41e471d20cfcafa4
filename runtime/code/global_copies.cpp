#include "runtime/code/global_copies.hpp"

#include <cstring>

#include "runtime/driver/address_prober.hpp"

namespace medusa {
namespace {

std::uint64_t word_at(const std::string& bytes, std::size_t offset) {
  std::uint64_t word = 0;
  std::memcpy(&word, &bytes[offset], sizeof word);
  return word;
}

bool may_be_address(std::uint64_t word) { return word >> 32 != 0 && word >> 47 == 0; }

}  // namespace

void global_copies::add(range fresh, range own) {
  by_fresh_address_[fresh.address] = {fresh, own};
  own_.add({own.address, own.size + 1});  // with the pointer to its end
}

std::vector<global_copies::copies> global_copies::all() const {
  std::vector<copies> listed;
  listed.reserve(by_fresh_address_.size());
  for (const auto& [address, one] : by_fresh_address_) listed.push_back(one);
  return listed;
}

std::optional<std::uint64_t> global_copies::in_own_copy(std::uint64_t address) const {
  const auto next = by_fresh_address_.upper_bound(address);
  if (next == by_fresh_address_.begin()) return std::nullopt;
  const auto& [fresh, own] = std::prev(next)->second;
  return address <= fresh.end() ? std::optional(own.address + (address - fresh.address)) : std::nullopt;
}

std::vector<range> global_copies::changes(range own, std::string fresh, const std::string& now,
                                          const std::function<bool(std::uint64_t)>& is_data) const {
  if (fresh == now) return {};
  range_set left_out;
  address_prober prober;
  for (std::size_t offset = 0; offset + 8 <= fresh.size(); ++offset) {
    const std::uint64_t initial = word_at(fresh, offset);
    const std::uint64_t word = word_at(now, offset);
    if (initial == word || !may_be_address(initial)) continue;
    std::optional<std::uint64_t> expected = in_own_copy(initial);
    if (!expected && (own.address + offset) % 8 == 0 && prober.is_mapped(initial) && prober.is_mapped(word) &&
        !own_.covers({word, 1}) && !is_data(word)) {
      left_out.add({own.address + offset, 8});
      expected = word;
    }
    if (!expected) continue;
    std::memcpy(&fresh[offset], &*expected, sizeof *expected);
    offset += 7;
  }
  return fresh == now ? std::vector<range>() : left_out.outside(own);
}

}  // namespace medusa
