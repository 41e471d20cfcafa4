#include "samples/llm/log.hpp"

#include <cstdio>
#include <string>

namespace medusa::llm {
namespace {
int log_rank = -1;
}

void set_log_rank(int rank) { log_rank = rank; }

void log_line(std::string_view text) {
  // One write a line, so that the lines of threads and ranks do not mix.
  const std::string line = log_rank < 0 ? fmt::format("medusa-sample-llm: {}\n", text)
                                        : fmt::format("medusa-sample-llm: rank {}: {}\n", log_rank, text);
  std::fputs(line.c_str(), stderr);
}

}  // namespace medusa::llm
