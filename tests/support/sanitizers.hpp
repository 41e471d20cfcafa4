#pragma once

namespace medusa::testing {

// A sanitizer maps terabytes of shadow memory. Many ordinary numbers then look like pointers into mapped
// memory, so Medusa has to ask the driver about them.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool has_shadow_memory = true;
#else
inline constexpr bool has_shadow_memory = false;
#endif

}  // namespace medusa::testing
