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

// The step is timed on the request that was admitted last, since no prefill comes after its own.
batch_time time_batch(const engine& kind, const server& target, int batch, int prompt, int output,
                      std::uint64_t& seed) {
  std::vector<completion_request> requests;
  requests.reserve(batch);
  for (int i = 0; i < batch; ++i) requests.push_back(kind.request(prompt, output, ++seed));
  const std::vector<completion> all = complete(kind, target, requests);
  const completion& last = *std::ranges::max_element(all, {}, &completion::first_token);
  batch_time result{.first_token = *last.first_token - all.front().sent,
                    .total = *std::ranges::max_element(all, {}, &completion::ended)->ended - all.front().sent,
                    .tokens = last.tokens};
  if (last.tokens > 1) result.step = (*last.ended - *last.first_token) / (last.tokens - 1);
  return result;
}

// Least squares, with neither term below 0.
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

// That layout has no column for the origin, so it goes with the library's name.
void add_latency(const engine& kind, bool graphs, int prompt, int output, const batch_time& time,
                 findings& into) {
  const std::string library = fmt::format("{} {} graphs", kind.is_sample() ? "medusa-sample-llm" : "engine",
                                          graphs ? "with" : "without");
  cells row{number_text(time.tokens),
            number_text(time.first_token),
            number_text(time.total),
            number_text(time.tokens / time.total),
            number_text(output),
            number_text(prompt),
            library,
            kind.settings.name,
            kind.origin()};
  into.found.rows[&latency_sheet].push_back(row);
  row.pop_back();
  row[6] += " [" + kind.origin() + ']';
  std::string& text = into.files["engine-latency.csv"];
  if (text.empty()) text = header_line(latency_sheet, row.size());
  text += csv_line(row);
}

}  // namespace

void measure_decode(const engine& kind, const server& target, bool graphs, const decode_settings& settings,
                    findings& into) {
  std::uint64_t seed = 0;
  std::vector<std::pair<int, double>> prefills;
  step_times measured;
  for (const int batch : settings.batches) {
    static_cast<void>(
        time_batch(kind, target, batch, settings.prompt_lengths.front(), 3, seed));  // to warm up
    std::vector<double> steps;
    for (const int prompt : settings.prompt_lengths) {
      for (const int output : settings.output_lengths) {
        kind.owner.show_progress(
            [&] { return fmt::format("batch {}, {} + {} tokens", batch, prompt, output); });
        std::vector<batch_time> times(settings.repeats);
        for (batch_time& each : times) each = time_batch(kind, target, batch, prompt, output, seed);
        std::ranges::sort(times, {}, &batch_time::total);
        const batch_time& middle = times[(times.size() - 1) / 2];
        into.found.rows[&decode_sheet].push_back(
            {kind.settings.name, graphs ? "yes" : "no", number_text(batch), number_text(prompt),
             number_text(middle.tokens), number_text(middle.total * 1000),
             middle.step ? number_text(*middle.step * 1000) : "", kind.origin()});
        if (middle.step) steps.push_back(*middle.step);
        if (batch != 1) continue;
        prefills.emplace_back(prompt, middle.first_token);
        add_latency(kind, graphs, prompt, output, middle, into);
      }
    }
    if (!steps.empty()) measured[batch] = median_of(steps);
  }
  if (!measured.empty()) (graphs ? into.times.graph_steps : into.times.eager_steps) = measured;
  if (!prefills.empty() && (graphs || !into.times.prefill)) into.times.prefill = line_through(prefills);
}

void run_decode(engine& kind, const decode_settings& settings, findings& into) {
  // Every mode with graphs decodes alike, so the first at hand stands for them.
  std::string_view with_graphs = sync_mode;
  for (const std::string_view mode : {async_mode, restored_mode}) {
    if (!kind.runs(with_graphs) && kind.runs(mode)) with_graphs = mode;
  }
  for (const std::string_view mode : {with_graphs, eager_mode}) {
    if (!kind.runs(mode)) {
      into.note_not_run(mode);
      continue;
    }
    kind.prepare(mode);
    kind.owner.announce(fmt::format("decoding in {}", mode));
    server target(kind, mode, 0, kind.is_sample());
    if (kind.is_sample()) {
      target.await_waiting();
      target.release();
    }
    target.await_ready();
    into.times.loading.emplace(mode, *target.ready - target.released);
    measure_decode(kind, target, mode != eager_mode, settings, into);
    target.await_stop();
  }
}

}  // namespace medusa::eval
