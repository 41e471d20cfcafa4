// The only work that the library does before the program calls it.

#include "support/streams.hpp"

namespace medusa {
namespace {

// By the first CUDA call, the program may have closed its standard error and opened a file of its own there.
__attribute__((constructor)) void on_load() { note_standard_error(); }

}  // namespace
}  // namespace medusa
