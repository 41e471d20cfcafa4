// Figures 2, 7, 8 and 9, and Table 1: where a start spends its time, and whether it answers as it should.
#include <algorithm>
#include <array>
#include <filesystem>

#include "evaluation/json.hpp"
#include "evaluation/live/experiments.hpp"
#include "evaluation/modes.hpp"
#include "serialization/archive.hpp"
#include "support/scope_exit.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

constexpr std::array prompts{"The capital of France is", "Seven times six is", "Three colours are red,",
                             "A processor is the part of a computer that"};
constexpr int answer_tokens = 16;

using stage_times = std::vector<std::pair<std::string, double>>;

struct start {
  std::optional<double> loading;  // known if the server was pre-spawned
  double total = 0;
  double first_token = 0;
  double put_off = 0;  // how much longer the first request took than the same request does later
  stage_times stages;
  std::vector<std::string> answers;
};

// Gives the sample engine's stages the paper's names, so that the report draws both in the same colours.
std::string paper_name(const std::string& stage) {
  return stage == "kv-profile" ? "init_kv_cache" : stage == "decode-graphs" ? "capture_model" : stage;
}

stage_times stages_in(const std::string& text, const std::string& list) {
  stage_times stages;
  try {
    const json_document source(text);
    for (std::size_t i = 0; i < source.list_size(list); ++i) {
      const std::optional<std::string> name = source.text(fmt::format("{}/{}/name", list, i));
      const std::optional<double> seconds = source.number(fmt::format("{}/{}/seconds", list, i));
      if (name && seconds >= 0) stages.emplace_back(paper_name(*name), *seconds);
    }
  } catch (const error&) {
    return {};  // the list is optional, and an engine may serve something else at /startup
  }
  return stages;
}

// Returns the stages that the engine lists at /startup. If it lists none, returns those in Medusa's report,
// if any, and one more stage for the rest of the loading time.
stage_times stages_of(const server& started) {
  stage_times stages = stages_in(started.get("/startup").value_or(""), "/stages");
  if (!stages.empty()) return stages;
  stages = stages_in(started.medusa_report(), "/ranks/0/stages");
  double rest = *started.ready - started.released;
  for (const auto& stage : stages) rest -= stage.second;
  stages.emplace_back("not itemised", std::max(rest, 0.0));
  return stages;
}

// Takes a quick measurement of decoding, so that the profile can be simulated even if `decode` is never run.
void sample_decode_times(const engine& tested, const server& target, std::string_view mode, profile& times) {
  if (!times.steps(mode).empty()) return;
  experiment_results sampled{.times = times};
  try {
    measure_decode(tested, target, mode != eager_mode, {{1, 8}, {8, 64}, {8}, 1}, sampled);
    times = sampled.times;
  } catch (const interruption&) {
    throw;
  } catch (const error& problem) {
    log_line(fmt::format("{}: the profile gets no decode times: {}", mode, problem.what()));
  }
}

start start_once(const engine& tested, std::string_view mode, bool prespawned, experiment_results& into) {
  server target(tested, mode, 0, prespawned);
  if (prespawned) {
    target.await_waiting();
    target.release();
  }
  target.await_ready();
  start result{.total = *target.ready - target.spawned};
  if (prespawned) result.loading = *target.ready - target.released;
  // The prompts are sent one at a time, since real engines round differently in different batches.
  for (const char* prompt : prompts) {
    const std::vector<completion> one =
        complete(tested, target, {{tested.settings.model, json_string(prompt), answer_tokens, false}});
    if (result.answers.empty()) result.first_token = *one[0].first_token - one[0].sent;
    result.answers.push_back(one[0].text);
  }
  const std::vector<completion> warm =
      complete(tested, target, {{tested.settings.model, json_string(prompts[0]), 1, false}});
  result.put_off = std::max(0.0, result.first_token - (*warm[0].first_token - warm[0].sent));
  result.stages = stages_of(target);
  if (const std::string miss = target.miss(); mode == restored_mode && !miss.empty()) {
    into.failures.push_back(fmt::format("{} did not restore: {}", mode, miss));
  }
  sample_decode_times(tested, target, mode, into.times);
  target.await_stop();
  return result;
}

void measure_offline(engine& tested, experiment_results& into) {
  const std::optional<double> unchecked = tested.is_sample() ? tested.capture(false) : std::nullopt;
  if (const std::optional<double> total = tested.capture(true)) {
    into.found.rows[&offline_sheet].push_back(
        {tested.settings.name, number_text(total), number_text(unchecked.value_or(*total)), "",
         unchecked ? number_text(std::max(0.0, *total - *unchecked)) : "", tested.origin()});
  }
  const std::string& path = tested.settings.archive;
  if (path.empty()) return;
  for (const std::string& each : std::filesystem::is_directory(path) ? archives_in(path) : cells{path}) {
    const archive opened(each);
    std::uint64_t nodes = 0;
    for (const rank_record& rank : opened.index().ranks) {
      for (const stage_entry& stage : rank.stages) nodes += stage.nodes;
    }
    into.found.rows[&graphs_sheet].push_back({tested.settings.name, std::to_string(nodes), "",
                                              std::to_string(opened.file_size()), tested.origin()});
  }
}

class summary {
 public:
  summary(const engine& tested, experiment_results& into) : tested_(tested), into_(into) {}

  void add(std::string_view mode, start measured) {
    if (reference_.empty()) reference_ = mode;
    starts_[mode].push_back(std::move(measured));
  }

  void record() {
    std::vector<double> process_starts;
    for (const std::string_view mode : all_modes) {
      if (!starts_.contains(mode)) continue;
      record_times(mode, starts_.at(mode));
      for (const start& each : starts_.at(mode))
        process_starts.push_back(each.total - each.loading.value_or(each.total));
    }
    if (!process_starts.empty()) into_.times.process_start = median_of(process_starts);
  }

 private:
  // All figures of a row come from one start, the one of median length.
  void record_times(std::string_view mode, std::vector<start> all) {
    const std::string answers = check_answers(mode, all);
    std::ranges::sort(all, {}, [](const start& each) { return each.loading.value_or(each.total); });
    const start& middle = all[(all.size() - 1) / 2];
    const std::string& model = tested_.settings.name;
    into_.found.rows[&loading_sheet].push_back({model, std::string(mode), number_text(middle.loading),
                                                number_text(middle.total), number_text(middle.first_token),
                                                answers, tested_.origin()});
    for (const auto& [stage, seconds] : middle.stages) {
      into_.found.rows[&stages_sheet].push_back(
          {model, std::string(mode), stage, number_text(seconds), tested_.origin()});
    }
    // A start that skips its warm-up leaves work to its first request. The profile counts that work as
    // loading, so that a simulation includes it.
    std::vector<double> put_off(all.size());
    std::ranges::transform(all, put_off.begin(), &start::put_off);
    into_.times.loading[std::string(mode)] = middle.loading.value_or(middle.total) + median_of(put_off);
  }

  std::string check_answers(std::string_view mode, const std::vector<start>& all) {
    const std::vector<std::string>& expected = starts_.at(reference_).front().answers;
    std::string difference;
    for (std::size_t repeat = 0; repeat < all.size(); ++repeat) {
      for (std::size_t i = 0; i < prompts.size(); ++i) {
        const std::string& answer = all[repeat].answers[i];
        into_.files["answers.txt"] += json_object({{"mode", json_string(mode)},
                                                   {"repeat", std::to_string(repeat + 1)},
                                                   {"prompt", json_string(prompts[i])},
                                                   {"answer", json_string(answer)}}) +
                                      '\n';
        if (answer == expected[i] || !difference.empty()) continue;
        difference =
            fmt::format("{} answers {} with {}, but the first {} start with {}", mode, in_quotes(prompts[i]),
                        in_quotes(answer), reference_, in_quotes(expected[i]));
      }
    }
    if (!difference.empty()) {
      (mode == restored_mode ? into_.failures : into_.found.notes).push_back(difference);
      return fmt::format("DIFFER from {}", reference_);
    }
    if (std::ranges::all_of(expected, &std::string::empty)) {
      if (mode == restored_mode)
        into_.failures.emplace_back("every answer is empty, so nothing was compared");
      return "empty";
    }
    if (mode != reference_) return fmt::format("same as {}", reference_);
    return starts_.size() == 1 ? "not compared" : "the reference";
  }

  const engine& tested_;
  experiment_results& into_;
  std::string_view reference_;
  std::map<std::string_view, std::vector<start>> starts_;
};

}  // namespace

void run_startup(engine& tested, const startup_settings& settings, experiment_results& into) {
  if (tested.runs(restored_mode)) measure_offline(tested, into);
  tested.prepare(async_mode);
  summary starts(tested, into);
  const scope_exit keep([&] { starts.record(); });
  // The modes take turns, so that caches and other load touch them alike.
  for (int repeat = 1; repeat <= settings.repeats; ++repeat) {
    for (const std::string_view mode : all_modes) {
      if (tested.runs(mode)) {
        tested.harness.announce(fmt::format("{}, start {} of {}", mode, repeat, settings.repeats));
        starts.add(mode, start_once(tested, mode, settings.prespawned || tested.is_sample(), into));
      } else if (repeat == 1) {
        into.note_not_run(mode);
      }
    }
  }
}

}  // namespace medusa::eval
