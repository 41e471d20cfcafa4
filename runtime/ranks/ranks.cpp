#include "runtime/ranks/ranks.hpp"

namespace medusa {

digest stage_identity(std::string_view name, std::uint32_t number) { return chain({number, 0}, name); }

}  // namespace medusa
