#include "support/digest.hpp"

#include <sys/random.h>
#include <xxhash.h>

#include <array>
#include <cerrno>

#include "support/error.hpp"

namespace medusa {

std::string digest::hex() const { return fmt::format("{:016x}{:016x}", high, low); }

digest digest_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

digest chain(const digest& so_far, std::string_view bytes) {
  const std::array<digest, 2> both{so_far, digest_of(bytes)};
  return digest_of({reinterpret_cast<const char*>(both.data()), sizeof both});
}

std::uint64_t random_number() {
  std::uint64_t number = 0;
  while (getrandom(&number, sizeof number, 0) != sizeof number) {
    if (errno != EINTR) fail_with_errno("getrandom");
  }
  return number;
}

}  // namespace medusa
