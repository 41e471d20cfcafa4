// Writing to descriptors that belong to the program, such as its standard error. They may be closed, broken,
// full, or by now another file altogether, and none of that may harm the program.
#pragma once

#include <string_view>

namespace medusa {

// Writes all the bytes to a pipe, terminal, socket or file, and raises no signal. It returns false, with
// errno set, if the write fails or if the reader takes nothing for a second.
[[nodiscard]] bool write_to_stream(int descriptor, std::string_view bytes) noexcept;

// Whether descriptor 1 or 2 is still a standard stream. If the program has closed the stream, the next file
// that it opens gets that number, and a line of Medusa's would damage the file.
[[nodiscard]] bool is_standard_stream(int descriptor);

// The library calls this as it is loaded. It notes which file standard error is, so that is_standard_stream
// can tell when the program has replaced it.
void note_standard_error() noexcept;

// The library calls this once. From then on, write_to_log drops a line that would block or damage the
// program. The project's own commands do not call it, and so wait for a slow reader such as a pager.
void log_as_guest() noexcept;

// Writes to standard error, and ignores a failure.
void write_to_log(std::string_view bytes);

}  // namespace medusa
