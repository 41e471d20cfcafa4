// Guards the work in which Medusa waits for other ranks. They may have gone on as if this rank had succeeded,
// so a failure there cannot fall back to a normal start. It ends the process, with a message that names the
// rank which is the cause.
#pragma once

#include <string>

#include "runtime/ranks/ranks.hpp"

namespace medusa {

// For one thread at a time.
class rank_wait {
 public:
  // Ranks can reach a vote minutes apart, but they do the work after it together.
  enum class kind { vote, work_after_vote };

  rank_wait(const rank_group& ranks, std::string_view stage, kind what)
      : ranks_(ranks), stage_(stage), kind_(what) {}
  ~rank_wait();
  rank_wait(const rank_wait&) = delete;
  rank_wait& operator=(const rank_wait&) = delete;

  // Starts the timeout afresh. `activity` completes "rank 0 ends while ...".
  void begin(std::string activity);
  [[noreturn]] void abandon(std::string_view cause) const;

 private:
  const rank_group& ranks_;
  std::string_view stage_;
  kind kind_;
  std::string activity_;
};

// Returns every rank's ballot. Ends the process if the all-gather fails or takes too long.
[[nodiscard]] std::vector<ballot> vote(const rank_group& ranks, ballot own, std::string_view stage);

}  // namespace medusa
