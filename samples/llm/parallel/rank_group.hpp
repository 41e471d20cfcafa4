// The processes of one tensor-parallel engine. Every message goes through rank 0.
//
// A rank that has lost a peer may be waiting for it inside a kernel or inside NCCL, where no
// exception can reach it. So a thread reads each channel, and a loss ends the process, with a
// message that names what the rank was doing.
#pragma once

#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <type_traits>
#include <vector>

#include "samples/llm/parallel/channel.hpp"

namespace medusa::llm {

struct rank_settings {
  int ranks = 1;
  int rank = 0;
  std::string rendezvous;  // HOST:PORT. Without it, rank 0 starts the others.
  int rendezvous_seconds = 120;
  int channel = -1;  // the socket of a rank that rank 0 started
};

class rank_group {
 public:
  // `arguments` is this process's command line.
  rank_group(const rank_settings& settings, const std::vector<std::string>& arguments);
  ~rank_group();
  rank_group(const rank_group&) = delete;
  rank_group& operator=(const rank_group&) = delete;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  void set_activity(std::string activity);
  [[nodiscard]] std::string activity() const;

  // These are collective, and for one thread at a time.
  std::string broadcast(std::string bytes_of_rank_0);
  std::string all_gather_bytes(std::string bytes);
  void barrier() { all_gather_bytes({}); }
  void leave();

  // Each rank's `count` values, in rank order.
  template <typename T>
  [[nodiscard]] std::vector<T> all_gather(const T* values, std::size_t count = 1) {
    static_assert(std::is_trivially_copyable_v<T>);
    const std::string bytes = all_gather_bytes({reinterpret_cast<const char*>(values), count * sizeof(T)});
    std::vector<T> gathered(bytes.size() / sizeof(T));
    std::memcpy(gathered.data(), bytes.data(), gathered.size() * sizeof(T));
    return gathered;
  }

 private:
  struct peer {
    int rank = 0;
    channel end;
    std::deque<std::string> inbox;
    std::thread reader;
  };

  void send_to_all(message_kind kind, std::string_view bytes);
  [[nodiscard]] std::string receive(peer& from);
  void read_from(peer& from);
  void note_loss(const std::string& cause);
  [[noreturn]] void end_process();

  int rank_;
  int size_;
  std::vector<pid_t> children_;
  std::deque<peer> peers_;
  std::mutex sending_;

  mutable std::mutex mutex_;  // guards the inboxes and all below
  std::condition_variable changed_;
  std::string activity_ = "start-up";
  bool lost_ = false;
  bool closing_ = false;
};

// The all-gather for medusa_set_ranks. `group` is a rank_group.
int all_gather_for_medusa(void* group, const void* send, void* receive, std::size_t bytes) noexcept;

}  // namespace medusa::llm
