// The scheduling policy of the TTFT experiment. The simulator and the live run both ask it where requests go.
#pragma once

#include <set>
#include <utility>
#include <vector>

namespace medusa::eval {

// The defaults are the paper's.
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

  // The first worker under the limit; else a new one in the first free slot; else the least loaded.
  [[nodiscard]] placement place();
  // A request has ended. Nothing changes until the next poll.
  void note_end(int slot);
  // Lowers the in-flight counts, and returns the slots that come free because their workers are idle.
  std::vector<int> poll();

  [[nodiscard]] const std::set<int>& busy_slots() const { return busy_; }

 private:
  void set_load(int slot, int load);

  int limit_;
  std::vector<int> loads_;  // in flight, as of the last poll; 0 in a free slot
  std::vector<int> ended_;
  std::set<int> free_;
  std::set<int> busy_;
  std::set<int> under_limit_;
  std::set<std::pair<int, int>> full_;  // load, slot
};

}  // namespace medusa::eval
