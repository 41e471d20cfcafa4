#include "evidence/witness.hpp"

#include <algorithm>

#include "support/thread.hpp"

namespace medusa {
namespace {

// A program that never becomes ready is compared after its last stage, and a first recording cannot know
// which that is. So it takes the state after each stage until a budget of bytes is spent. If the last stage
// comes later, the command records again and names it.
constexpr std::uint64_t guessing_budget = 1 << 30;
constexpr std::uint64_t most_bytes_of_a_guess = 256 << 20;
// The other work of a guess is charged to the same budget. A refusal is a guess that found too much memory.
constexpr std::uint64_t cost_of_a_guess = 4 << 20;
constexpr std::uint64_t cost_of_an_area = 16 << 10;
constexpr std::uint64_t cost_of_a_refusal = 64 << 20;

}  // namespace

witness::witness(process_state& process, journal_writer& journal, std::string folder,
                 const evidence_plan& plan, exec_finder restored_graph)
    : process_(process),
      journal_(journal),
      folder_(std::move(folder)),
      plan_(plan),
      restored_graph_(std::move(restored_graph)) {
  const auto own = std::ranges::find(plan_.ranks, process_.declared.ranks.rank, &rank_plan::rank);
  if (own != plan_.ranks.end()) own_ = std::move(*own);
  plan_.ranks.clear();
  globals_.include(own_.expected.modules);
  if (plan_.takes_requests) start_thread("medusa-compare", [this] { serve_requests(); }).detach();
}

void witness::attempt(const char* what, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& failure) {
    try {
      journal_.append(evidence_failed{fmt::format("{} could not be compared: {}", what, failure.what())});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the journal is marked as failed
    }
  }
}

void witness::begin_stage() {
  skips_stage_replays_ = carries_caches_ = false;
  if (!plan_.watches_stages || restored_graph_) return;
  try {
    watch_.emplace(process_, globals_, own_.watched);
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): what the stage changes then stays a difference
  }
}

void witness::end_stage(const stage_record* stage, const range_set& written_elsewhere) {
  watch_.reset();
  attempt("graphs", [&] { graphs_.end_stage(skips_stage_replays_ ? nullptr : stage); });
  if (stage != nullptr) attempt("kernels", [&] { state_.note_kernels(*stage); });
  ++stages_ended_;
  // A further stage outdates the state, unless it only carries caches.
  if (has_final_state_ && (restored_graph_ ? stages_ended_ > own_.expected.after_stages : carries_caches_))
    return;
  has_final_state_ = false;
  if (own_.state_after_stages == stages_ended_) {
    attempt("memory", [&] { take_state(written_elsewhere); });
  } else if (plan_.guesses_last_stage && spent_on_guesses_ < guessing_budget) {
    guess_last_stage(written_elsewhere);
  }
}

void witness::guess_last_stage(const range_set& ignored) {
  std::optional<state_seen> state;
  try {
    state = state_.take(most_bytes_of_a_guess);
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): the command asks again if it needs this state
  }
  spent_on_guesses_ +=
      state ? cost_of_a_guess + cost_of_an_area * state->areas.size() + total_bytes(state->areas)
            : cost_of_a_refusal;
  if (state) report_state(std::move(*state), ignored);
}

void witness::take_state(const range_set& ignored) {
  report_state(restored_graph_ ? state_.take_like(own_.expected) : state_.take().value(), ignored);
}

void witness::report_state(state_seen state, const range_set& ignored) {
  state.after_stages = stages_ended_;
  state.is_final = has_final_state_;
  // A thread that loads weights gets further during a stage that runs than during one that is restored. So
  // the areas that other threads have written are not compared.
  for (area_seen& area : state.areas) {
    if (!ignored.inside({area.holder_address + area.span.offset, area.span.size}).empty())
      std::ranges::fill(area.digests, no_digest);
  }
  journal_.append(std::move(state));
}

void witness::take_final_state() {
  if (std::exchange(has_final_state_, true)) return;
  attempt("memory", [&] {
    take_state({});
    // What start-up has launched so far is part of that state, and of no answer.
    static_cast<void>(graphs_.take_launched());
  });
}

void witness::begin_answers() { take_final_state(); }

void witness::put_answer(answer_given answer, std::string_view bytes) {
  attempt("an answer", [&] {
    process_.settle();
    answer.graphs = graphs_.take_launched();
    answer.bytes = put_blob(journal_, bytes);
    journal_.append(std::move(answer));
  });
}

void witness::note_launches(bool by_probe) {
  attempt("graphs", [&] {
    process_.settle();
    journal_.append(graphs_launched{by_probe, graphs_.take_launched()});
  });
}

void witness::replay_graphs() {
  if (plan_.skips_replays) return;
  attempt("replays", [&] {
    if (restored_graph_) return graphs_.replay_restored(own_.replays, restored_graph_);
    graphs_.replay_copies();
  });
}

// Replays come last, since one that faults leaves the context unusable.
void witness::ready() {
  take_final_state();
  note_launches(false);
  if (!plan_.takes_requests) replay_graphs();
}

// The command ends this start by a URL or a probe, at moments that the program knows nothing of.
void witness::serve_requests() {
  for (const request which : {request::take_state, request::finish}) {
    while (!is_requested(folder_, which)) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    const std::lock_guard lock(process_.declared.mutex);
    if (which == request::take_state) {
      relax_capture_mode_for_good();  // not earlier, since the thread can start before the driver does
      take_final_state();
      note_launches(false);
    } else {
      note_launches(true);
      replay_graphs();
    }
    attempt("a request", [&] { journal_.append(request_served{which}); });
  }
}

}  // namespace medusa
