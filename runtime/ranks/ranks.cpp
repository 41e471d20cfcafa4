#include "runtime/ranks/ranks.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa {

digest stage_identity(std::string_view name, std::uint32_t number) { return chain({number, 0}, name); }

std::vector<ballot> rank_group::vote(const ballot& own, std::string_view stage) const {
  std::vector<ballot> ballots(world_size, own);
  if (world_size == 1) return ballots;
  const int status = allgather(context, &own, ballots.data(), sizeof own);
  if (status != 0) abandon(stage, "voting", fmt::format("the program's all-gather returned {}", status));
  return ballots;
}

void rank_group::abandon(std::string_view stage, std::string_view step, std::string_view cause) const {
  log_line(
      fmt::format("rank {} ends while {} in stage {}: {}. Another rank may have died. To start without "
                  "Medusa, set {}=1 on every rank.",
                  rank, step, in_quotes(stage), cause, settings::disable));
  _exit(settings::fatal_status);
}

}  // namespace medusa
