// Finds the rank that the others are waiting for, so that a failure's message can name it.
//
// Neither the program's all-gather nor NCCL tells which rank is missing. So each rank has a thread that says
// how far it has got to any rank of the same host that asks. The answers only ever shape a message.
#pragma once

#include <atomic>
#include <mutex>

#include "runtime/ranks/ranks.hpp"
#include "support/file.hpp"

namespace medusa {

// Its thread never ends, so it must never be destroyed. Safe on several threads.
class roll_call {
 public:
  // If the socket or the thread cannot be had, this rank neither asks nor answers.
  explicit roll_call(std::uint32_t rank);

  // For this rank's ballots.
  [[nodiscard]] roll_call_address address() const { return own_; }
  // Learns the other ranks' addresses. Until the first vote has ended, no rank can be asked.
  void meet(const std::vector<ballot>& ballots);
  // All ranks count the same steps, so one with a lower count is behind.
  void take_step() { ++step_; }

  // Asks the other ranks, which takes up to a second, and returns a sentence on what is wrong with which.
  // Call it only before the process ends. A rank that is merely behind counts only if this one `has_waited`.
  [[nodiscard]] std::string find_cause(bool has_waited);

 private:
  struct message;
  struct peer {
    roll_call_address address;
    std::optional<std::uint64_t> step;  // once it has answered
    bool is_leaving = false;            // it is ending because of another rank
    bool has_ended = false;
  };

  void answer_questions();
  // Returns false if nothing listens at the address.
  bool send(const message& sent, std::uint64_t token) const;
  [[nodiscard]] bool is_near(const peer& other) const;
  [[nodiscard]] std::vector<peer> ask_all();
  void announce_leaving(const std::vector<peer>& peers) const;

  std::uint32_t rank_;
  descriptor socket_;
  roll_call_address own_;
  std::atomic<std::uint64_t> step_ = 0;

  std::mutex mutex_;
  std::vector<peer> peers_;  // by rank
};

}  // namespace medusa
