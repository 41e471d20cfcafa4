#include "evaluation/simulation/profile.hpp"

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "evaluation/embedded.hpp"
#include "evaluation/input/text.hpp"
#include "evaluation/json.hpp"
#include "evaluation/modes.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

constexpr int largest_batch = 1 << 16;
constexpr double longest_time = 86400;

double seconds_at(const json_document& source, const std::string& pointer) {
  const std::optional<double> value = source.number(pointer);
  if (!value || *value < 0 || *value > longest_time) {
    fail("{} must be from 0 to {} seconds", pointer, longest_time);
  }
  return *value;
}

int batch_at(const json_document& source, const std::string& pointer) {
  const double value = source.number(pointer).value_or(0);
  if (value < 1 || value > largest_batch || value != std::floor(value)) {
    fail("{} must be a whole number from 1 to {}", pointer, largest_batch);
  }
  return static_cast<int>(value);
}

step_times steps_at(const json_document& source, const std::string& pointer) {
  step_times steps;
  for (std::size_t i = 0; i < source.list_size(pointer); ++i) {
    const int batch = batch_at(source, fmt::format("{}/{}/batch", pointer, i));
    if (!steps.emplace(batch, seconds_at(source, fmt::format("{}/{}/step_s", pointer, i))).second) {
      fail("{} has batch size {} twice", pointer, batch);
    }
  }
  return steps;
}

profile parse_profile(std::string_view text) {
  const json_document source(text);
  profile times{.model = std::string(trimmed(source.text("/model").value_or("model"))),
                .origin = source.text("/origin").value_or("of unstated origin"),
                .graph_steps = steps_at(source, "/decode/graph"),
                .eager_steps = steps_at(source, "/decode/eager")};
  if (source.has("/max_batch")) times.max_batch = batch_at(source, "/max_batch");
  if (source.has("/process_start_s")) times.process_start = seconds_at(source, "/process_start_s");
  for (const std::string_view mode : all_modes) {
    const std::string pointer = fmt::format("/loading_s/{}", mode);
    if (source.has(pointer)) times.loading.emplace(mode, seconds_at(source, pointer));
  }
  if (source.has("/prefill")) {
    times.prefill = {seconds_at(source, "/prefill/base_s"), seconds_at(source, "/prefill/per_token_s")};
  }
  return times;
}

std::string steps_json(const step_times& steps) {
  std::vector<std::string> items;
  for (const auto& [batch, seconds] : steps) {
    items.push_back(json_object({{"batch", json_number(batch)}, {"step_s", json_number(seconds)}}));
  }
  return json_list(items);
}

}  // namespace

const step_times& profile::steps(std::string_view mode) const {
  return mode == eager_mode ? eager_steps : graph_steps;
}

std::string profile::lacks(std::string_view mode) const {
  if (!loading.contains(mode))
    return fmt::format("/loading_s/{}, which `medusa eval startup` measures", mode);
  if (!prefill) return "/prefill, which `medusa eval decode` measures";
  if (!steps(mode).empty()) return "";
  return fmt::format("/decode/{}, which `medusa eval decode` measures",
                     mode == eager_mode ? "eager" : "graph");
}

double step_seconds(const step_times& known, int batch) {
  if (known.size() == 1) return known.begin()->second;
  auto upper = known.lower_bound(batch);
  if (upper == known.begin()) ++upper;
  if (upper == known.end()) --upper;
  const auto lower = std::prev(upper);
  const double slope = (upper->second - lower->second) / (upper->first - lower->first);
  // Noise can make the largest batch look faster than the one before. Do not extrapolate such a fall.
  if (batch > upper->first && slope < 0) return upper->second;
  return std::max(0.0, lower->second + slope * (batch - lower->first));
}

std::vector<std::string> shipped_profiles() { return {"qwen-4b", "llama-7b"}; }

profile load_profile(const std::string& name_or_path) {
  if (strcasecmp(name_or_path.c_str(), "qwen-4b") == 0) return parse_profile(eval_qwen_4b);
  if (strcasecmp(name_or_path.c_str(), "llama-7b") == 0) return parse_profile(eval_llama_7b);
  if (access(name_or_path.c_str(), F_OK) != 0) {
    fail("the profile {} is neither qwen-4b, llama-7b nor a file", in_quotes(name_or_path));
  }
  const std::string text = read_text(name_or_path);
  try {
    return parse_profile(text);
  } catch (const error& problem) {
    fail("{}: {}", name_or_path, problem.what());
  }
}

std::string profile_json(const profile& times) {
  json_fields loading;
  for (const auto& [mode, seconds] : times.loading) loading.emplace_back(mode, json_number(seconds));
  const std::string prefill = !times.prefill
                                  ? "null"
                                  : json_object({{"base_s", json_number(times.prefill->base)},
                                                 {"per_token_s", json_number(times.prefill->per_token)}});
  const json_fields decode{{"graph", steps_json(times.graph_steps)},
                           {"eager", steps_json(times.eager_steps)}};
  return json_object({{"model", json_string(times.model)},
                      {"origin", json_string(times.origin)},
                      {"max_batch", json_number(times.max_batch)},
                      {"process_start_s", json_number(times.process_start)},
                      {"loading_s", json_object(loading)},
                      {"prefill", prefill},
                      {"decode", json_object(decode, ",\n            ")}},
                     ",\n ") +
         '\n';
}

}  // namespace medusa::eval
