// Figure 3: what graphs save on each token.
#include <algorithm>

#include "evaluation/live/experiments.hpp"
#include "evaluation/modes.hpp"

namespace medusa::eval {
namespace {

struct batch_time {
  double first_token = 0;
  double total = 0;
  std::optional<double> step;
  int tokens = 0;
};

// Sends a batch of requests together. The time of a decode step is taken from the request that the server
// admitted last, because no other request's prefill interrupts its decoding.
batch_time time_batch(const engine& tested, const server& target, int batch, int prompt, int output,
                      std::uint64_t& seed) {
  std::vector<completion_request> requests;
  requests.reserve(batch);
  for (int i = 0; i < batch; ++i) requests.push_back(tested.request(prompt, output, ++seed));
  const std::vector<completion> all = complete(tested, target, requests);
  const completion& last = *std::ranges::max_element(all, {}, &completion::first_token);
  batch_time result{.first_token = *last.first_token - all.front().sent,
                    .total = *std::ranges::max_element(all, {}, &completion::ended)->ended - all.front().sent,
                    .tokens = last.tokens};
  if (last.tokens > 1) result.step = (*last.ended - *last.first_token) / (last.tokens - 1);
  return result;
}

// Fits a line to (prompt tokens, seconds) by least squares, keeping its slope and its intercept at 0 or
// above.
prefill_time line_through(const std::vector<std::pair<int, double>>& points) {
  double mean_tokens = 0;
  double mean_seconds = 0;
  for (const auto& [tokens, seconds] : points) {
    mean_tokens += tokens / static_cast<double>(points.size());
    mean_seconds += seconds / static_cast<double>(points.size());
  }
  double spread = 0;
  double together = 0;
  for (const auto& [tokens, seconds] : points) {
    spread += (tokens - mean_tokens) * (tokens - mean_tokens);
    together += (tokens - mean_tokens) * (seconds - mean_seconds);
  }
  const double slope = spread < 0.25 ? 0 : std::clamp(together / spread, 0.0, mean_seconds / mean_tokens);
  return {std::max(0.0, mean_seconds - slope * mean_tokens), slope};
}

// Adds a row to engine-latency.csv. That public layout has no column for the origin, so the origin is put in
// brackets in the Library cell.
void add_latency(const engine& tested, bool graphs, int prompt, int output, const batch_time& time,
                 experiment_results& into) {
  const std::string library = fmt::format("{} {} graphs", tested.is_sample() ? "medusa-sample-llm" : "engine",
                                          graphs ? "with" : "without");
  cells row{number_text(time.tokens),
            number_text(time.first_token),
            number_text(time.total),
            number_text(time.tokens / time.total),
            number_text(output),
            number_text(prompt),
            library,
            tested.settings.name,
            tested.origin()};
  into.found.rows[&latency_sheet].push_back(row);
  row.pop_back();
  row[6] += " [" + tested.origin() + ']';
  std::string& text = into.files["engine-latency.csv"];
  if (text.empty()) text = header_line(latency_sheet, row.size());
  text += csv_line(row);
}

}  // namespace

void measure_decode(const engine& tested, const server& target, bool graphs, const decode_settings& settings,
                    experiment_results& into) {
  std::uint64_t seed = 0;
  std::vector<std::pair<int, double>> prefills;
  step_times measured;
  for (const int batch : settings.batches) {
    static_cast<void>(
        time_batch(tested, target, batch, settings.prompt_lengths.front(), 3, seed));  // to warm up
    std::vector<double> steps;
    for (const int prompt : settings.prompt_lengths) {
      for (const int output : settings.output_lengths) {
        tested.harness.show_progress(
            [&] { return fmt::format("batch {}, {} + {} tokens", batch, prompt, output); });
        std::vector<batch_time> times(settings.repeats);
        for (batch_time& each : times) each = time_batch(tested, target, batch, prompt, output, seed);
        std::ranges::sort(times, {}, &batch_time::total);
        const batch_time& middle = times[(times.size() - 1) / 2];
        into.found.rows[&decode_sheet].push_back(
            {tested.settings.name, graphs ? "yes" : "no", number_text(batch), number_text(prompt),
             number_text(middle.tokens), number_text(middle.total * 1000),
             middle.step ? number_text(*middle.step * 1000) : "", tested.origin()});
        if (middle.step) steps.push_back(*middle.step);
        if (batch != 1) continue;
        prefills.emplace_back(prompt, middle.first_token);
        add_latency(tested, graphs, prompt, output, middle, into);
      }
    }
    if (!steps.empty()) measured[batch] = median_of(steps);
  }
  if (!measured.empty()) (graphs ? into.times.graph_steps : into.times.eager_steps) = measured;
  if (!prefills.empty() && (graphs || !into.times.prefill)) into.times.prefill = line_through(prefills);
}

void run_decode(engine& tested, const decode_settings& settings, experiment_results& into) {
  // All modes with graphs decode at the same speed, so only the first that can run is measured.
  std::string_view with_graphs = sync_mode;
  for (const std::string_view mode : {async_mode, restored_mode}) {
    if (!tested.runs(with_graphs) && tested.runs(mode)) with_graphs = mode;
  }
  for (const std::string_view mode : {with_graphs, eager_mode}) {
    if (!tested.runs(mode)) {
      into.note_not_run(mode);
      continue;
    }
    tested.prepare(mode);
    tested.harness.announce(fmt::format("decoding in {}", mode));
    server target(tested, mode, 0, tested.is_sample());
    if (tested.is_sample()) {
      target.await_waiting();
      target.release();
    }
    target.await_ready();
    into.times.loading.emplace(mode, *target.ready - target.released);
    measure_decode(tested, target, mode != eager_mode, settings, into);
    target.await_stop();
  }
}

}  // namespace medusa::eval
