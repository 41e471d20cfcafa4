// Figures 10 and 11: time to first token (TTFT) on servers that the autoscaler starts when they are needed.
// Requests are sent at their planned times, whether or not earlier ones have been answered.
#include <algorithm>
#include <deque>
#include <list>
#include <memory>

#include "evaluation/live/experiments.hpp"
#include "evaluation/modes.hpp"
#include "evaluation/requests.hpp"
#include "support/scope_exit.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

struct slot {
  std::unique_ptr<server> active;
  std::unique_ptr<server> leaving;  // a server that is stopping; the next one waits for its GPU memory
  std::deque<std::unique_ptr<server>> spares;
  std::deque<std::size_t> waiting;
};

class load_driver {
 public:
  load_driver(const engine& tested, std::string_view mode, const trace& load, const ttft_settings& settings,
              ttft_run& run)
      : tested_(tested),
        mode_(mode),
        settings_(settings),
        run_(run),
        scaler_(settings.scheduling),
        slots_(settings.scheduling.slots) {
    for (const request& each : load.requests) run_.requests.push_back({.planned = each});
  }

  void drive() {
    spawn_spares();
    began_ = tested_.harness.now();
    while (next_ < run_.requests.size() || !scaler_.busy_slots().empty()) {
      read_answers();
      // If this process has fallen behind, the overdue arrivals and polls still happen in their planned
      // order.
      while (std::min(next_arrival(), next_poll()) <= now()) {
        next_poll() <= next_arrival() ? poll() : arrive();
        if (next_ == run_.requests.size() && scaler_.busy_slots().empty()) break;
      }
      for (int index = 0; index < std::ssize(slots_); ++index) tend(index);
      tested_.harness.show_progress([&] {
        return fmt::format("{:.0f} s, {} of {} requests arrived, {} ended, {} failed, {} busy", now(), next_,
                           run_.requests.size(), ended_, failed_,
                           count_text(scaler_.busy_slots().size(), "slot"));
      });
      tested_.harness.wait(std::min({next_arrival() - now(), next_poll() - now(), 0.004}));
    }
    for (slot& each : slots_) {
      if (each.leaving) each.leaving->await_stop();
    }
  }

  std::string miss;

 private:
  [[nodiscard]] double now() const { return tested_.harness.now() - began_; }
  [[nodiscard]] double next_poll() const {
    return static_cast<double>(polls_ + 1) * settings_.scheduling.poll_seconds;
  }
  [[nodiscard]] double next_arrival() const {
    return next_ < run_.requests.size() ? run_.requests[next_].planned.arrival
                                        : std::numeric_limits<double>::max();
  }
  [[nodiscard]] double since_arrival(const request_outcome& outcome, double time) const {
    return time - began_ - outcome.planned.arrival;
  }

  void spawn_spares() {
    for (int index = 0; index < std::ssize(slots_); ++index) refill(index);
    for (const slot& each : slots_) {
      for (const auto& spare : each.spares) spare->await_waiting();
    }
  }

  void refill(int index) {
    while (std::ssize(slots_[index].spares) < settings_.spares) {
      slots_[index].spares.push_back(std::make_unique<server>(tested_, mode_, index, true));
    }
  }

  void arrive() {
    const autoscaler::placement place = scaler_.place();
    run_.requests[next_].slot = place.slot;
    run_.requests[next_].started_worker = place.starts_worker;
    slots_[place.slot].waiting.push_back(next_++);
  }

  void poll() {
    run_.seconds = next_poll();
    ++polls_;
    for (const int index : scaler_.poll()) {
      slot& freed = slots_[index];
      if (miss.empty() && freed.active->ready) miss = freed.active->miss();
      freed.leaving = std::move(freed.active);
    }
  }

  void tend(int index) {
    slot& place = slots_[index];
    if (place.leaving && place.leaving->stop()) {
      place.leaving.reset();
      if (next_ < run_.requests.size()) refill(index);
    }
    if (place.waiting.empty() || place.leaving) return;
    if (!place.active && place.spares.empty()) {
      place.active = std::make_unique<server>(tested_, mode_, index, false);
    } else if (!place.active) {
      place.active = std::move(place.spares.front());
      place.spares.pop_front();
      place.active->release();
    }
    if (!place.active->advance()) return;
    for (; !place.waiting.empty(); place.waiting.pop_front()) send(place.waiting.front(), *place.active);
  }

  void send(std::size_t number, const server& target) {
    request_outcome& outcome = run_.requests[number];
    if (!target.ready) return finish(outcome, target.error);
    const completion_request body = tested_.request(
        outcome.planned.prompt_tokens, outcome.planned.output_tokens, (settings_.seed << 32) + number);
    completion& call =
        open_.emplace_back(number, completion(tested_.harness, target.port, body, tested_.settings.timeout))
            .second;
    outcome.sent = since_arrival(outcome, call.sent);
    call.advance();
  }

  void read_answers() {
    open_.remove_if([&](auto& entry) {
      request_outcome& outcome = run_.requests[entry.first];
      completion& call = entry.second;
      const bool has_ended = call.advance();
      if (call.first_token) outcome.ttft = since_arrival(outcome, *call.first_token);
      outcome.tokens = call.tokens;
      if (has_ended) finish(outcome, call.error);
      return has_ended;
    });
  }

  void finish(request_outcome& outcome, const std::string& error) {
    outcome.status = error.empty() ? ok_status : failed_status;
    outcome.error = error;
    outcome.ended = since_arrival(outcome, tested_.harness.now());
    scaler_.note_end(*outcome.slot);
    ++ended_;
    if (!error.empty() && failed_++ == 0) log_line(fmt::format("{}: a request failed: {}", mode_, error));
  }

  const engine& tested_;
  std::string_view mode_;
  const ttft_settings& settings_;
  ttft_run& run_;
  autoscaler scaler_;
  std::vector<slot> slots_;
  std::list<std::pair<std::size_t, completion>> open_;
  double began_ = 0;
  std::size_t next_ = 0;
  std::size_t polls_ = 0;
  std::size_t ended_ = 0;
  std::size_t failed_ = 0;
};

void record(const engine& tested, const ttft_settings& settings, const trace& load, const std::string& name,
            const std::vector<ttft_run>& runs, experiment_results& into) {
  std::string& text = into.files["requests.csv"];
  if (text.empty()) {
    text =
        "series,repeat,request,arrival_s,prompt_tokens,output_tokens,slot,started_worker,sent_s,ttft_s,end_s,"
        "tokens,status,error,run_s,load,seed,slots,in_flight_limit,prespawned,medusa_version,engine_version,"
        "driver,origin\n";
  }
  for (std::size_t repeat = 0; repeat < runs.size(); ++repeat) {
    for (std::size_t i = 0; i < runs[repeat].requests.size(); ++i) {
      const request_outcome& each = runs[repeat].requests[i];
      text += csv_line({name,
                        std::to_string(repeat + 1),
                        std::to_string(i + 1),
                        number_text(each.planned.arrival),
                        number_text(each.planned.prompt_tokens),
                        number_text(each.planned.output_tokens),
                        number_text(each.slot),
                        each.started_worker ? "true" : "false",
                        number_text(each.sent),
                        number_text(each.ttft),
                        number_text(each.ended),
                        number_text(each.tokens),
                        each.status,
                        each.error,
                        number_text(runs[repeat].seconds),
                        load.source,
                        std::to_string(settings.seed),
                        number_text(settings.scheduling.slots),
                        number_text(settings.scheduling.in_flight_limit),
                        settings.spares > 0 ? "true" : "false",
                        MEDUSA_VERSION,
                        tested.settings.version,
                        tested.host.driver,
                        tested.origin()});
    }
  }
  const ttft_series& series = into.found.series.emplace_back(pooled_series(name, tested.origin(), runs));
  if (series.failed != 0 && series.failed == series.count)
    into.failures.push_back(name + ": every request failed");
}

void run_series(const engine& tested, std::string_view mode, const trace& load, const ttft_settings& settings,
                experiment_results& into) {
  std::string name = series_name(tested.settings.name, mode, load.rate);
  while (std::ranges::count(into.found.series, name, &ttft_series::name) != 0) name += '+';
  std::vector<ttft_run> runs;
  const scope_exit keep([&] { record(tested, settings, load, name, runs, into); });
  for (int repeat = 1; repeat <= settings.repeats; ++repeat) {
    const std::string title =
        settings.repeats == 1 ? name : fmt::format("{}, run {} of {}", name, repeat, settings.repeats);
    tested.harness.announce(title);
    load_driver driver(tested, mode, load, settings, runs.emplace_back());
    driver.drive();
    if (mode == restored_mode && !driver.miss.empty()) {
      into.failures.push_back(fmt::format("{}: a server did not restore: {}", title, driver.miss));
    }
  }
}

}  // namespace

void run_ttft(engine& tested, const ttft_settings& settings, experiment_results& into) {
  for (const std::string_view mode : all_modes) tested.prepare(mode);
  if (tested.host.gpus > 0 && std::ssize(tested.settings.gpus) < settings.scheduling.slots) {
    into.found.notes.push_back(fmt::format("{} slots share {}", settings.scheduling.slots,
                                           count_text(tested.settings.gpus.size(), "GPU")));
  }
  for (const std::string_view mode : all_modes) {
    if (!tested.runs(mode)) into.note_not_run(mode);
  }
  for (const trace& load : settings.loads) {
    for (const std::string_view mode : all_modes) {
      if (tested.runs(mode)) run_series(tested, mode, load, settings, into);
    }
  }
}

}  // namespace medusa::eval
