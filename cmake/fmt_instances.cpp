// The one translation unit that holds fmt's code. All others include <fmt/core.h> only.
#define FMT_HEADER_ONLY
#include <fmt/format.h>
