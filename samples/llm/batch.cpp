#include "samples/llm/batch.hpp"

#include <algorithm>
#include <random>

#include "samples/llm/model/json.hpp"
#include "samples/llm/stopwatch.hpp"

namespace medusa::llm {
namespace {

class timed_batch {
 public:
  explicit timed_batch(scheduler& engine) : engine_(engine) {}

  void submit(const std::vector<int>& prompt, int max_tokens) {
    outputs_.push_back(engine_.submit(prompt, max_tokens));
    result_.answers.push_back({.prompt = prompt});
  }

  void advance() {
    engine_.advance();
    if (result_.first_token_seconds == 0 && outputs_.front()->has_unread()) {
      result_.first_token_seconds = elapsed_.seconds();
    }
  }

  batch_result finish() {
    while (engine_.unfinished() > 0) advance();
    const double later_seconds = elapsed_.seconds() - result_.first_token_seconds;
    double later_tokens = 0;
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      batch_result::answer& answer = result_.answers[i];
      while (const std::optional<int> token = outputs_[i]->next()) answer.tokens.push_back(*token);
      answer.finish_reason = outputs_[i]->finish_reason();
      later_tokens += static_cast<double>(answer.tokens.size() - 1);
    }
    if (later_tokens > 0) result_.later_tokens_per_second = later_tokens / later_seconds;
    return result_;
  }

 private:
  scheduler& engine_;
  stopwatch elapsed_;
  std::vector<std::shared_ptr<completion>> outputs_;
  batch_result result_;
};

}  // namespace

batch_result complete_prompts(scheduler& engine, const std::vector<std::vector<int>>& prompts,
                              int max_tokens) {
  timed_batch batch(engine);
  for (const std::vector<int>& prompt : prompts) batch.submit(prompt, max_tokens);
  return batch.finish();
}

batch_result run_workload(scheduler& engine, int steps, int max_sequences, int vocabulary) {
  constexpr int longest_prompt = 12;
  constexpr int longest_completion = 48;  // enough to cross into a second KV block
  std::mt19937 random(1);                 // NOLINT(bugprone-random-generator-seed): it must repeat
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  const int half = engine.longest_sequence() / 2;

  timed_batch batch(engine);
  for (int step = 0; step < steps; ++step) {
    // A wave begins when the last one has drained. Now and then a straggler joins.
    const int unfinished = engine.unfinished();
    const int arrivals = unfinished == 0 ? max_sequences : (unfinished > 1 && up_to(16) == 1 ? 1 : 0);
    for (int i = 0; i < arrivals; ++i) {
      std::vector<int> prompt(up_to(std::min(longest_prompt, half)));
      for (int& token : prompt) token = up_to(vocabulary) - 1;
      batch.submit(prompt, up_to(std::min(longest_completion, half)));
    }
    batch.advance();
  }
  return batch.finish();
}

std::string to_json(const batch_result& result, const tokenizer& words, const worker_report& report,
                    double startup_seconds) {
  json out = {{"device", report.device},
              {"startup_seconds", startup_seconds},
              {"weights_seconds", report.weights_seconds},
              {"first_token_seconds", result.first_token_seconds},
              {"tokens_per_second", result.later_tokens_per_second},
              {"kv_blocks", report.kv_blocks},
              {"eager_steps", report.eager_steps},
              {"graph_steps", json::object()},
              {"captured_late", report.captured_late}};
  for (const auto& [size, steps] : report.graph_steps) out["graph_steps"][std::to_string(size)] = steps;
  for (const worker_report::stage& stage : report.stages) {
    out["stages"].push_back({{"name", stage.name}, {"restored", stage.restored}, {"seconds", stage.seconds}});
  }
  for (const batch_result::answer& answer : result.answers) {
    out["completions"].push_back({{"prompt_tokens", answer.prompt},
                                  {"tokens", answer.tokens},
                                  {"text", words.decode(answer.tokens)},
                                  {"finish_reason", answer.finish_reason}});
  }
  return to_text(out);
}

}  // namespace medusa::llm
