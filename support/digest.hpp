#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

namespace medusa {

// An XXH3-128 hash. It detects accidental changes, and is no defence against someone who can write the data.
struct digest {
  std::uint64_t low = 0;
  std::uint64_t high = 0;

  auto operator<=>(const digest&) const = default;
  [[nodiscard]] std::string hex() const;
};

struct digest_hash {
  [[nodiscard]] std::size_t operator()(const digest& one) const noexcept { return one.low; }
};

[[nodiscard]] digest digest_of(std::string_view bytes);

// Hashes a sequence piece by piece. `so_far` is the result for the earlier pieces, and `bytes` is the next.
[[nodiscard]] digest chain(const digest& so_far, std::string_view bytes);

// Returns a random number from the kernel, which differs in every call and process.
[[nodiscard]] std::uint64_t random_number();

}  // namespace medusa
