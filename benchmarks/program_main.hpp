// The body of `main` for the programs that the benchmarks start.
#pragma once

#include <cstdio>
#include <exception>

namespace medusa::bench {

// Calls `run` with the command line's words. If `run` throws, this prints the error and returns 1.
template <typename Words>
int program_main(int count, char** arguments, void (*run)(const Words&)) {
  try {
    run({arguments, arguments + count});
    return 0;
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "error: %s\n", failure.what());
    return 1;
  }
}

}  // namespace medusa::bench
