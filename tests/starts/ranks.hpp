// What scripts with several ranks share.
#pragma once

#include "tests/starts/scenario.hpp"

namespace medusa::testing {

// Returns once every rank's stream is idle.
inline void meet(program& engine) {
  MUST(cuStreamSynchronize(engine.stream));
  engine.gather("", 1);
}

}  // namespace medusa::testing
