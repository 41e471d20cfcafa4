// Rank 0 takes requests, plans steps and sends each to the other ranks, which only run them.
#include <cstdio>
#include <optional>

#include "samples/llm/batch.hpp"
#include "samples/llm/log.hpp"
#include "samples/llm/options.hpp"
#include "samples/llm/server.hpp"
#include "samples/llm/stopwatch.hpp"

namespace medusa::llm {
namespace {

void follow(const options& given, const model& source, rank_group& group) {
  worker own(source, given.engine, group);
  own.announce_ready();
  for (std::string bytes; !(bytes = group.broadcast({})).empty();) std::ignore = own.run(step_from(bytes));
  own.shut_down();
}

void log_start(const worker_report& report, double seconds) {
  std::string stages;
  for (const worker_report::stage& stage : report.stages) {
    stages +=
        fmt::format(", {} {} in {:.3f} s", stage.name, stage.restored ? "restored" : "ran", stage.seconds);
  }
  log("ready in {:.3f} s on {}: weights loaded in {:.3f} s{}", seconds, report.device, report.weights_seconds,
      stages);
}

std::vector<worker_report::stage> all_stages(const worker_report& report, double tokenizer_seconds) {
  std::vector<worker_report::stage> stages{{"init_model", false, report.setup_seconds},
                                           {"load_weights", false, report.weights_seconds},
                                           {"init_tokenizer", false, tokenizer_seconds}};
  stages.insert(stages.end(), report.stages.begin(), report.stages.end());
  return stages;
}

void wait_for_a_line() {
  log("waiting to start");
  for (int each = 0; (each = std::getchar()) != '\n';) {
    if (each == EOF) fail("standard input ended before a line came to start the engine");
  }
}

void lead(const options& given, const model& source, rank_group& group, const stopwatch& since_start) {
  const stopwatch since_tokenizer;
  const tokenizer words = open_tokenizer(given.model);
  const double tokenizer_seconds = since_tokenizer.seconds();
  std::vector<std::vector<int>> prompts;
  prompts.reserve(given.prompts.size());
  for (const std::string& text : given.prompts) {
    prompts.push_back(given.chat ? words.encode_chat(text) : words.encode(text));
  }

  worker own(source, given.engine, group);
  scheduler engine(given.engine, source.config, own.report().kv_blocks, [&](const step& work) {
    group.broadcast(to_bytes(work));
    return own.run(work);
  });
  own.announce_ready();
  const double startup_seconds = since_start.seconds();
  log_start(own.report(), startup_seconds);

  if (given.serves()) {
    const server http(given.port, given.engine.max_sequences(), source.name, words, engine,
                      all_stages(own.report(), tokenizer_seconds));
    log("listening on http://127.0.0.1:{}", http.port());
    for (;;) {
      engine.wait_for_requests();
      engine.advance();
    }
  }
  const batch_result result =
      prompts.empty()
          ? run_workload(engine, given.workload_steps, given.engine.max_sequences(), source.config.vocabulary)
          : complete_prompts(engine, prompts, given.max_tokens);
  group.broadcast({});
  own.shut_down();

  if (given.json) {
    fmt::print("{}\n", to_json(result, words, own.report(), startup_seconds));
  } else {
    for (const batch_result::answer& answer : result.answers) fmt::print("{}\n", words.decode(answer.tokens));
  }
  if (std::fflush(stdout) != 0) fail("cannot write the output: {}", std::strerror(errno));
}

int run(const std::vector<std::string>& arguments, options given) {
  std::optional<gpu> early;  // keeps the context for the worker
  if (given.wait_to_start && given.ranks.channel < 0) {
    early.emplace(given.ranks.rank);
    wait_for_a_line();
  }
  const stopwatch since_start;
  const model source = open_model(given.model, given.tiny);
  std::ignore = shard_of(source.config, 0, given.ranks.ranks);  // fails once here, not on every rank
  given.engine.context = std::min(given.engine.context, source.config.max_positions);

  rank_group group(given.ranks, arguments);
  try {
    group.rank() == 0 ? lead(given, source, group, since_start) : follow(given, source, group);
    group.leave();
    return 0;
  } catch (const std::exception& error) {
    if (group.size() == 1) throw;
    log("error during {}: {}", group.activity(), error.what());
    return 1;
  }
}

}  // namespace
}  // namespace medusa::llm

int main(int count, char** arguments) {
  try {
    return medusa::llm::run({arguments, arguments + count}, medusa::llm::parse_options(count, arguments));
  } catch (const std::exception& error) {
    medusa::llm::log_line(std::string("error: ") + error.what());
    return 1;
  }
}
