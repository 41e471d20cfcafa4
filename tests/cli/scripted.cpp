// Apart from the fixture, since the GPU bundle packs every program that one of its tests names.
#include "tests/cli/fixture.hpp"

namespace medusa::testing {

command scripted(const command& steps) {
  return command{"--", built("libexec/tests/scripted_engine")} + steps;
}

}  // namespace medusa::testing
