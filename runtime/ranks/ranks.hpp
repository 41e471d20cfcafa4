// A process's place among its ranks, and the ballots by which they restore a stage together or not at all.
// rank_wait.hpp holds the vote.
#pragma once

#include <optional>
#include <vector>

#include "support/digest.hpp"

namespace medusa {

enum class stance : std::uint32_t { cannot_restore, can_restore, always_runs, recording };

// Where a rank answers the roll call. A token of 0 means that it does not.
struct roll_call_address {
  std::uint64_t host = 0;
  std::uint64_t token = 0;
};

// What one rank tells the others about a stage. Ranks may run different releases, so the size and layout must
// not change.
struct ballot {
  digest stage;  // of its name and its number
  std::uint64_t capture_id = 0;
  stance position = stance::cannot_restore;
  std::uint32_t has_imports = 0;  // the stage opens peers' buffers, so a second vote follows
  std::uint64_t peer_token = 0;
  std::uint64_t nccl_balance = 0;  // sums to 0 over all ranks if their NCCL calls pair up
  roll_call_address roll_call;
};
static_assert(sizeof(ballot) == 64);

[[nodiscard]] digest stage_identity(std::string_view name, std::uint32_t number);

struct rank_group {
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  int (*allgather)(void* context, const void* send, void* receive, std::size_t bytes_per_rank) = nullptr;
  void* context = nullptr;
};

}  // namespace medusa
