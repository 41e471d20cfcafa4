// Runs that end by themselves: --prompt and --workload.
#pragma once

#include <vector>

#include "samples/llm/engine/scheduler.hpp"
#include "samples/llm/engine/worker.hpp"
#include "samples/llm/model/tokenizer.hpp"

namespace medusa::llm {

struct batch_result {
  struct answer {
    std::vector<int> prompt;
    std::vector<int> tokens;
    std::string finish_reason;
  };
  std::vector<answer> answers;
  double first_token_seconds = 0;
  double later_tokens_per_second = 0;
};

[[nodiscard]] batch_result complete_prompts(scheduler& engine, const std::vector<std::vector<int>>& prompts,
                                            int max_tokens);

// Requests come in waves, so that the batch takes every size and eager steps fall between those of
// graphs. They are the same in every run.
[[nodiscard]] batch_result run_workload(scheduler& engine, int steps, int max_sequences, int vocabulary);

[[nodiscard]] std::string to_json(const batch_result& result, const tokenizer& words,
                                  const worker_report& report, double startup_seconds);

}  // namespace medusa::llm
