// The behaviours that MEDUSA_EMULATOR_QUIRKS turns on and off. Unlike a misbehaviour, a quirk is something
// that a real driver may do, so Medusa has to work with each.
#pragma once

namespace medusa::emulator {

enum class quirk {
#define QUIRK(identifier, name, by_default) identifier,
#include "emulator/driver/quirks.def"
#undef QUIRK
};

[[nodiscard]] bool has(quirk which);

}  // namespace medusa::emulator
