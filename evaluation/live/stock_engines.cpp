#include "evaluation/live/stock_engines.hpp"

#include <algorithm>
#include <array>

#include "evaluation/modes.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

struct stock_engine {
  std::string_view name;
  std::string_view serve;  // the command, up to its model
  std::string_view without_graphs;
};

constexpr std::array stock_engines{
    stock_engine{"vllm", "vllm serve", "--enforce-eager"},
    stock_engine{"sglang", "sglang serve --model-path",
                 "--disable-decode-cuda-graph --disable-prefill-cuda-graph"},
};

// The engines have no mode that loads weights beside their other work. So for `async`, Medusa reads the
// start's files ahead, and does nothing else.
constexpr std::string_view all_but_reading_ahead = "caches,bytecode,imports,gc";

}  // namespace

std::vector<std::string> stock_engine_names() {
  std::vector<std::string> names;
  names.reserve(stock_engines.size());
  for (const stock_engine& one : stock_engines) names.emplace_back(one.name);
  return names;
}

void add_stock_commands(engine_settings& settings, const std::string& medusa) {
  const stock_engine& chosen = *std::ranges::find(stock_engines, settings.stock_engine, &stock_engine::name);
  std::string serve = fmt::format("{} {}", chosen.serve, shell_word(settings.model));
  for (const std::string& word : settings.arguments) serve += ' ' + shell_word(word);
  serve += " --host 127.0.0.1 --port {port}";
  const std::string start = "CUDA_VISIBLE_DEVICES={gpu} exec";
  const std::string archive = shell_word(settings.archive);

  settings.capture_command = fmt::format("{} {} capture -o {} -- {}", start, medusa, archive, serve);
  settings.commands.emplace(sync_mode, fmt::format("{} {}", start, serve));
  settings.commands.emplace(async_mode,
                            fmt::format("MEDUSA_PLAN_OFF={} {} {} run {} -- env MEDUSA_DISABLE=1 {}",
                                        all_but_reading_ahead, start, medusa, archive, serve));
  settings.commands.emplace(eager_mode, fmt::format("{} {} {}", start, serve, chosen.without_graphs));
  settings.commands.emplace(restored_mode,
                            fmt::format("{} {} run {} --strict -- {}", start, medusa, archive, serve));
}

}  // namespace medusa::eval
