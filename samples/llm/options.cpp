#include "samples/llm/options.hpp"

#include <CLI/CLI.hpp>
#include <cstdlib>

namespace medusa::llm {
namespace {

// vLLM's 35: 1, 2, 4 and the multiples of 8 up to 256.
std::vector<int> default_batch_sizes() {
  std::vector<int> sizes = {1, 2, 4};
  for (int size = 8; size <= 256; size += 8) sizes.push_back(size);
  return sizes;
}

CLI::Option* add_number(CLI::App& app, const char* name, int& value, int least, int most, const char* help) {
  return app.add_option(name, value, help)->check(CLI::Range(least, most))->capture_default_str();
}

void add_model_options(CLI::App& app, options& given) {
  app.option_defaults()->group("Model");
  auto* folder =
      app.add_option("--model", given.model, "A Hugging Face folder; without it, a built-in model");
  add_number(app, "--layers", given.tiny.layers, 1, 1024, "The built-in model's depth")->excludes(folder);
  add_number(app, "--width", given.tiny.width, 64, 1 << 15, "The built-in model's width")->excludes(folder);
  app.add_option("--seed", given.tiny.seed, "The seed of the built-in model's weights")->excludes(folder);
}

void add_work_options(CLI::App& app, options& given) {
  app.option_defaults()->group("Work");
  auto* prompt = app.add_option("--prompt", given.prompts, "Complete this text and exit; may be repeated")
                     ->allow_extra_args(false);
  app.add_flag("--chat", given.chat, "Make each prompt a user's turn of a ChatML conversation")
      ->needs(prompt);
  add_number(app, "--max-tokens", given.max_tokens, 1, 1 << 20, "The longest completion")->needs(prompt);
  auto* workload = app.add_option("--workload", given.workload_steps,
                                  "Run a fixed mix of requests for at least this many steps, and exit")
                       ->check(CLI::Range(1, 1 << 30))
                       ->excludes(prompt);
  auto* port =
      add_number(app, "--port", given.port, 0, 65535, "Serve on this loopback port; 0 picks a free one")
          ->excludes(prompt)
          ->excludes(workload);
  app.add_flag("--wait-to-start", given.wait_to_start,
               "Make a CUDA context, then wait for a line on standard input before loading");
  app.add_flag("--json", given.json, "Print token ids, stages and times as JSON")->excludes(port);
}

void add_engine_options(CLI::App& app, engine_settings& engine) {
  app.option_defaults()->group("Engine");
  app.add_option("--batch-sizes", engine.batch_sizes, "Sizes that get a decode graph (1,2,4,8,16,24,...,256)")
      ->delimiter(',')
      ->check(CLI::Range(1, 1024));
  add_number(app, "--profile-tokens", engine.profile_tokens, 1, 1 << 15, "Tokens in the largest step");
  add_number(app, "--context", engine.context, 2, 1 << 17, "Tokens in the longest sequence");
  app.add_option("--memory-fraction", engine.memory_fraction, "The part of the GPU's memory to fill")
      ->check(CLI::Range(0.0, 1.0))
      ->capture_default_str();
  app.add_flag("--eager", engine.eager, "Use no graphs");
  app.add_flag("--async-load", engine.async_load, "Load weights on another thread, during the stages");
}

void add_rank_options(CLI::App& app, options& given) {
  app.option_defaults()->group("Tensor parallelism");
  add_number(app, "--tensor-parallel", given.ranks.ranks, 1, max_ranks, "Ranks, each a process");
  app.add_option("--all-reduce", given.engine.all_reduce, "Our own kernels over CUDA IPC, or NCCL")
      ->check(CLI::IsMember({"custom", "nccl"}))
      ->capture_default_str();
  app.add_option("--two-shot-bytes", given.engine.two_shot_bytes, "The smallest two-shot custom all-reduce")
      ->capture_default_str();
  auto* rank = add_number(app, "--rank", given.ranks.rank, 0, max_ranks - 1, "Be only this rank");
  app.add_option("--rendezvous", given.ranks.rendezvous, "HOST:PORT, where rank 0 listens for the others")
      ->needs(rank);
  add_number(app, "--rendezvous-timeout", given.ranks.rendezvous_seconds, 1, 86400,
             "Seconds to wait for them");
  app.add_option("--channel", given.ranks.channel)->group("");
}

void check_together(const CLI::App& app, const options& given) {
  if (app.count("--rank") > 0 && given.ranks.rendezvous.empty() && given.ranks.channel < 0) {
    throw CLI::ValidationError("--rank requires --rendezvous");
  }
  if (given.ranks.rank >= given.ranks.ranks) {
    throw CLI::ValidationError("--rank must be less than --tensor-parallel");
  }
  if (given.json && given.serves()) throw CLI::ValidationError("--json requires --prompt or --workload");
}

}  // namespace

options parse_options(int count, const char* const* arguments) {
  options given;
  CLI::App app(
      "A small Llama and Qwen2 engine that shows how to use Medusa.\n"
      "Without --prompt or --workload it serves /v1/completions and /health.",
      "medusa-sample-llm");
  add_model_options(app, given);
  add_work_options(app, given);
  add_engine_options(app, given.engine);
  add_rank_options(app, given);
  try {
    app.parse(count, arguments);
    check_together(app, given);
  } catch (const CLI::ParseError& error) {
    std::exit(app.exit(error) == 0 ? 0 : 2);
  }

  std::vector<int>& sizes = given.engine.batch_sizes;
  if (sizes.empty()) sizes = default_batch_sizes();
  std::ranges::sort(sizes);
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  return given;
}

}  // namespace medusa::llm
