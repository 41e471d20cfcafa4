#include "support/settings.hpp"

#include <strings.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

#include "support/error.hpp"
#include "support/text.hpp"

namespace medusa::settings {

std::string text(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool is_on(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr &&
         std::ranges::none_of(std::array{"", "0", "false", "no", "off"},
                              [&](const char* off) { return strcasecmp(value, off) == 0; });
}

std::uint64_t number(const char* name, std::uint64_t otherwise) {
  const std::string whole = text(name);
  if (whole.empty()) return otherwise;
  std::string_view digits = whole;
  const bool hexadecimal = digits.starts_with("0x") || digits.starts_with("0X");
  if (hexadecimal) digits.remove_prefix(2);
  const std::size_t unit = std::string_view("KMGT").find(whole.back());
  const std::size_t shift = unit == std::string_view::npos ? 0 : 10 * (unit + 1);
  if (shift != 0) digits.remove_suffix(1);
  std::uint64_t value = 0;
  const auto [end, status] = std::from_chars(digits.begin(), digits.end(), value, hexadecimal ? 16 : 10);
  if (status != std::errc() || end != digits.end() || value > UINT64_MAX >> shift) {
    fail("{} is {}, which is not a number", name, in_quotes(whole));
  }
  return value << shift;
}

std::uint64_t peer_timeout_seconds() { return number(peer_timeout, 300); }

std::uint64_t vote_timeout_seconds() { return number(peer_timeout, 1800); }

bool is_usable_range(range addresses) {
  constexpr std::uint64_t step = 1ULL << 30;
  constexpr range user_space{4 * step, (1ULL << 47) - 4 * step};
  return addresses.size != 0 && addresses.address % step == 0 && addresses.size % step == 0 &&
         user_space.holds(addresses);
}

range address_range() {
  // The default lies below the addresses at which Linux places executables and heaps. It is large enough for
  // PyTorch's expandable segments, each of which reserves more addresses than the GPU has memory.
  const range addresses{number(range_base, 0x2F0000000000), number(range_size, 4ULL << 40)};
  if (!is_usable_range(addresses)) {
    fail("{} and {} must be multiples of 1 GiB that give a range between 4 GiB and 128 TiB", range_base,
         range_size);
  }
  return addresses;
}

}  // namespace medusa::settings
