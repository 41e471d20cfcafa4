#include "interpose/session/value_digest.hpp"

#include <cstring>

#include "runtime/driver/address_prober.hpp"

namespace medusa {

// Text and numbers can look like addresses too, so a word counts as a pointer only if it points at something.
digest with_value(const digest& so_far, std::string_view key, std::string_view bytes, range fixed_range) {
  std::string steady(bytes);
  address_prober prober;
  for (std::size_t offset = 0; offset + 8 <= steady.size(); offset += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, &steady[offset], sizeof word);
    if (!fixed_range.holds(word) && prober.is_usable(word)) std::memset(&steady[offset], 0, sizeof word);
  }
  return chain(chain(so_far, key), steady);
}

}  // namespace medusa
