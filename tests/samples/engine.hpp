// Starts the sample engine, and reads what it prints.
#pragma once

#include <string>
#include <vector>

#include "samples/llm/model/json.hpp"
#include "tests/support/process.hpp"

// Skips a test whose ranks this machine cannot run.
#define NEEDS_RANKS(ranks, all_reduce)                                                         \
  if (const std::string why = ::medusa::testing::obstacle_to(ranks, all_reduce); !why.empty()) \
  GTEST_SKIP() << why

namespace medusa::testing {

using llm::json;

// The engine with `options`, and with small sizes wherever they set none.
[[nodiscard]] command engine(const command& options);

// Options for a tensor-parallel engine that uses both custom kernels in its graphs.
[[nodiscard]] command on_ranks(int ranks, const std::string& all_reduce);

// What this machine lacks for these ranks, or "". Ranks that share a real GPU take turns on it at every
// all-reduce, so four or more need a GPU each.
[[nodiscard]] std::string obstacle_to(int ranks, const std::string& all_reduce);

// Options for one of two ranks that are started separately.
[[nodiscard]] command as_rank(int rank, const std::string& all_reduce, const std::string& rendezvous);
[[nodiscard]] std::string free_loopback_address();

// What --json printed. Throws unless the engine succeeded.
[[nodiscard]] json report_of(const outcome& result);
[[nodiscard]] std::vector<std::vector<int>> tokens_of(const json& report);
[[nodiscard]] std::vector<std::string> restored_stages(const json& report);

// The number that follows `words` in `text`.
[[nodiscard]] int number_after(const std::string& words, const std::string& text);
[[nodiscard]] int occurrences(const std::string& words, const std::string& text);

}  // namespace medusa::testing
