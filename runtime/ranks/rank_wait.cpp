#include "runtime/ranks/rank_wait.hpp"

#include <unistd.h>

#include "runtime/ranks/roll_call.hpp"
#include "runtime/ranks/watchdog.hpp"
#include "support/error.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

// A process has one rank, and these objects' threads run until it ends.
watchdog& the_watchdog() {
  static auto* const only = new watchdog;
  return *only;
}

roll_call& the_roll_call(const rank_group& ranks) {
  static auto* const only = new roll_call(ranks.rank);
  return *only;
}

// A rank has to vote whatever its settings are, so a bad one cannot be an error here.
std::uint64_t timeout_seconds(rank_wait::kind what) {
  static bool has_warned = false;
  try {
    return what == rank_wait::kind::vote ? settings::vote_timeout_seconds()
                                         : settings::peer_timeout_seconds();
  } catch (const error& failure) {
    if (!std::exchange(has_warned, true))
      log_line(fmt::format("{}, so ranks wait without a limit", failure.what()));
    return 0;
  }
}

[[noreturn]] void end_process(const rank_group& ranks, std::string_view stage, std::string_view activity,
                              std::string_view cause, bool has_waited) {
  const std::string others = ranks.world_size > 1 ? the_roll_call(ranks).find_cause(has_waited) + ' ' : "";
  log_line(
      fmt::format("rank {} ends while {} in stage {}: {}. {}To start without Medusa, set {}=1 on every rank.",
                  ranks.rank, activity, in_quotes(stage), cause, others, settings::disable));
  _exit(settings::fatal_status);
}

}  // namespace

rank_wait::~rank_wait() { the_watchdog().disarm(); }

void rank_wait::begin(std::string activity) {
  the_watchdog().disarm();  // its thread reads the activity
  activity_ = std::move(activity);
  const std::uint64_t seconds = timeout_seconds(kind_);
  the_watchdog().arm(seconds, [this, seconds] {
    end_process(ranks_, stage_, activity_,
                fmt::format("nothing happened for {} s ({})", seconds, settings::peer_timeout), true);
  });
}

void rank_wait::abandon(std::string_view cause) const {
  the_watchdog().disarm();
  // An all-gather may have a timeout of its own.
  end_process(ranks_, stage_, activity_, cause, kind_ == kind::vote);
}

std::vector<ballot> vote(const rank_group& ranks, ballot own, std::string_view stage) {
  std::vector<ballot> ballots(ranks.world_size, own);
  if (ranks.world_size == 1) return ballots;
  roll_call& others = the_roll_call(ranks);
  own.roll_call = others.address();
  rank_wait waiting(ranks, stage, rank_wait::kind::vote);
  waiting.begin("voting");
  others.take_step();
  const int status = ranks.allgather(ranks.context, &own, ballots.data(), sizeof own);
  if (status != 0) waiting.abandon(fmt::format("the program's all-gather returned {}", status));
  others.meet(ballots);
  others.take_step();
  return ballots;
}

}  // namespace medusa
