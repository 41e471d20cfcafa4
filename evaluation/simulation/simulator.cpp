#include "evaluation/simulation/simulator.hpp"

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <queue>

#include "evaluation/modes.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

// Time is counted in whole nanoseconds, so that sums are exact and equal times compare as equal. A double
// holds them exactly for 104 days. After that it rounds, where an integer would overflow.
using ticks = double;
constexpr ticks second = 1e9;

ticks ticks_of(double seconds) { return std::round(seconds * second); }

struct worker {
  ticks clock = 0;  // when its next step can begin
  std::int64_t steps = 0;
  std::deque<std::size_t> waiting;
  // For each request in the batch, the count of decode steps at which it ends.
  std::priority_queue<std::int64_t, std::vector<std::int64_t>, std::greater<>> running;
  std::deque<ticks> ends;  // when requests ended that the autoscaler has not been told of
};

// Workers do not affect each other, so each is brought up to date only when an arrival or a poll looks at it.
class simulator {
 public:
  simulator(const profile& times, std::string_view mode, const trace& load, const policy& chosen,
            double start)
      : requests_(load.requests),
        prefill_(*times.prefill),
        cold_start_(ticks_of(start)),
        period_(ticks_of(chosen.poll_seconds)),
        next_poll_(period_),
        scaler_(chosen),
        workers_(chosen.slots) {
    for (int batch = 1; batch <= times.max_batch; ++batch) {
      steps_.push_back(std::max(1.0, ticks_of(step_seconds(times.steps(mode), batch))));
    }
    result_.ttft.resize(requests_.size());
  }

  simulation run() {
    for (std::size_t index = 0; index < requests_.size(); ++index) {
      const ticks now = ticks_of(requests_[index].arrival);
      while (next_poll_ <= now && !scaler_.busy_slots().empty()) poll();
      next_poll_ = (std::floor(now / period_) + 1) * period_;
      arrive(index, now);
    }
    while (!scaler_.busy_slots().empty()) poll();
    result_.seconds = (next_poll_ - period_) / second;
    return std::move(result_);
  }

 private:
  void arrive(std::size_t index, ticks now) {
    const autoscaler::placement place = scaler_.place();
    worker& chosen = workers_[place.slot];
    if (place.starts_worker) {
      chosen.clock = now + cold_start_;
      ++result_.cold_starts;
    }
    advance(chosen, now);
    chosen.waiting.push_back(index);
  }

  void poll() {
    for (const int slot : scaler_.busy_slots()) {
      worker& each = workers_[slot];
      advance(each, next_poll_);
      for (; !each.ends.empty() && each.ends.front() <= next_poll_; each.ends.pop_front())
        scaler_.note_end(slot);
    }
    scaler_.poll();
    next_poll_ += period_;
  }

  // Runs the steps that begin before `now`.
  void advance(worker& busy, ticks now) {
    while (busy.clock < now) {
      if (!busy.waiting.empty() && busy.running.size() < steps_.size()) {
        prefill(busy);
      } else if (!busy.running.empty()) {
        decode(busy, now);
      } else {
        busy.clock = now;
      }
      for (; !busy.running.empty() && busy.running.top() <= busy.steps; busy.running.pop()) {
        busy.ends.push_back(busy.clock);
      }
    }
  }

  void prefill(worker& busy) {
    const request& admitted = requests_[busy.waiting.front()];
    busy.clock += ticks_of(prefill_.base + prefill_.per_token * admitted.prompt_tokens);
    result_.ttft[busy.waiting.front()] = (busy.clock - ticks_of(admitted.arrival)) / second;
    busy.running.push(busy.steps + admitted.output_tokens - 1);
    busy.waiting.pop_front();
  }

  // Decode steps all take the same time until a request ends, so this takes all of them up to that point, or
  // up to `now`, at once.
  void decode(worker& busy, ticks now) const {
    const ticks step = steps_[busy.running.size() - 1];
    const double count =
        std::min(static_cast<double>(busy.running.top() - busy.steps), std::ceil((now - busy.clock) / step));
    busy.clock += count * step;
    busy.steps += static_cast<std::int64_t>(count);
  }

  const std::vector<request>& requests_;
  prefill_time prefill_;
  std::vector<ticks> steps_;  // the time of a decode step, by batch size less one
  ticks cold_start_;
  ticks period_;
  ticks next_poll_;
  autoscaler scaler_;
  std::vector<worker> workers_;
  simulation result_;
};

// How far two sets of TTFTs are apart. It compares deciles, which leaves out the few slowest requests: those
// waited for a cold start, and say little about the prefill time.
double distance(std::vector<double> simulated, const std::vector<double>& known) {
  std::ranges::sort(simulated);
  double sum = 0;
  for (int decile = 1; decile <= 9; ++decile) {
    sum += std::abs(std::log(*percentile(simulated, simulated.size(), decile / 10.0) /
                             *percentile(known, known.size(), decile / 10.0)));
  }
  return sum;
}

}  // namespace

simulation simulate(const profile& times, std::string_view mode, const trace& load, const policy& chosen,
                    bool with_process_start) {
  if (const std::string lack = times.lacks(mode); !lack.empty()) {
    fail("the profile of {} lacks {}", in_quotes(times.model), lack);
  }
  const double start = times.loading.find(mode)->second + (with_process_start ? times.process_start : 0);
  return simulator(times, mode, load, chosen, start).run();
}

ttft_series series_of(simulation run, const profile& times, std::string_view mode, const trace& load) {
  const std::size_t count = run.ttft.size();
  ttft_series series{.name = series_name(times.model, mode, load.rate),
                     .origin = fmt::format("simulated from {} and times {}", load.source, times.origin),
                     .count = count,
                     .throughput = static_cast<double>(count) / run.seconds};
  set_samples(series, std::move(run.ttft), count);
  return series;
}

prefill_time fit_prefill(profile times, const trace& load, const policy& chosen,
                         const std::vector<ttft_series>& known) {
  std::vector<std::pair<std::string_view, const ttft_series*>> targets;
  for (const std::string_view mode : all_modes) {
    const auto found = std::ranges::find_if(known, [&](const ttft_series& each) {
      return is_same_name(each.name, series_name(times.model, mode, load.rate));
    });
    const bool is_whole = found != known.end() && found->complete && found->failed == 0;
    if (is_whole && !found->samples.empty() && found->samples.front() > 0)
      targets.emplace_back(mode, &*found);
  }
  if (targets.empty()) fail("there is no whole CDF called {}", series_name(times.model, "MODE", load.rate));

  // The distance is not a smooth function of the prefill time, so this searches a grid. The grid ends at the
  // median TTFT, which a prefill cannot exceed.
  constexpr int grid = 32;
  const double median = *targets.front().second->p50;
  prefill_time best;
  double least = std::numeric_limits<double>::infinity();
  for (int base = 1; base <= grid; ++base) {
    for (int slope = 0; slope <= grid; ++slope) {
      times.prefill = {median * base / grid, median * slope / grid / 200};
      double sum = 0;
      for (const auto& [mode, target] : targets) {
        sum += distance(simulate(times, mode, load, chosen).ttft, target->samples);
      }
      if (sum < least) best = *times.prefill;
      least = std::min(least, sum);
    }
  }
  return best;
}

}  // namespace medusa::eval
