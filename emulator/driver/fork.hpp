// What a fork does to the pages that the program has registered.
#pragma once

namespace medusa::emulator {

// Runs in the parent, after a fork, if the driver has the quirk "fork-detaches-pages".
void detach_private_pages();

}  // namespace medusa::emulator
