#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

namespace medusa {

// XXH3-128. It finds accidents; it is no defence against someone who can write the data.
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

// The digest of a sequence: of `bytes` after whatever `so_far` stands for.
[[nodiscard]] digest chain(const digest& so_far, std::string_view bytes);

// Differs in every call and process.
[[nodiscard]] std::uint64_t random_number();

}  // namespace medusa
