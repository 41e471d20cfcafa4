// Keeps Medusa's own system calls from sending signals to the program.
#pragma once

#include <sys/types.h>

#include <string_view>

namespace medusa {

// One call of write(2), with the same result and errno, that raises no signal. A plain write kills the
// process with SIGPIPE if a pipe has no reader, kills it with SIGXFSZ at the limit on file sizes, and may
// stop it with SIGTTOU if it runs in the background of a terminal.
[[nodiscard]] ssize_t write_without_signal(int descriptor, std::string_view bytes) noexcept;

}  // namespace medusa
