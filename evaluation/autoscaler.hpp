// The scheduling policy of the TTFT experiment. The simulator and the live run both ask it where requests go.
#pragma once

#include <set>
#include <utility>
#include <vector>

namespace medusa::eval {

// A slot is a place for one worker, which is one server. The defaults are the paper's.
struct policy {
  int slots = 4;
  int in_flight_limit = 16;
  double poll_seconds = 1;

  bool operator==(const policy&) const = default;
};

class autoscaler {
 public:
  struct placement {
    int slot = 0;
    bool starts_worker = false;
  };

  explicit autoscaler(const policy& chosen);

  // Chooses a slot for a request: that of the first worker under the in-flight limit, or else the first free
  // slot, where a worker then starts, or else that of the least loaded worker.
  [[nodiscard]] placement place();
  // A request has ended. Nothing changes until the next poll.
  void note_end(int slot);
  // Lowers the in-flight counts, and returns the slots that come free because their workers are idle.
  std::vector<int> poll();

  [[nodiscard]] const std::set<int>& busy_slots() const { return busy_; }

 private:
  void set_load(int slot, int load);

  int limit_;
  std::vector<int> loads_;  // by slot, the requests in flight as of the last poll; 0 in a free slot
  std::vector<int> ended_;  // by slot, the requests that have ended since the last poll
  std::set<int> free_;
  std::set<int> busy_;
  std::set<int> under_limit_;
  std::set<std::pair<int, int>> full_;  // load, slot
};

}  // namespace medusa::eval
