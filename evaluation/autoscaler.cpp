#include "evaluation/autoscaler.hpp"

namespace medusa::eval {

autoscaler::autoscaler(const policy& chosen)
    : limit_(chosen.in_flight_limit), loads_(chosen.slots), ended_(chosen.slots) {
  for (int slot = 0; slot < chosen.slots; ++slot) free_.insert(free_.end(), slot);
}

autoscaler::placement autoscaler::place() {
  const bool starts_worker = under_limit_.empty() && !free_.empty();
  int slot = 0;
  if (starts_worker) {
    slot = *busy_.insert(free_.extract(free_.begin())).position;
  } else {
    slot = under_limit_.empty() ? full_.begin()->second : *under_limit_.begin();
  }
  set_load(slot, loads_[slot] + 1);
  return {slot, starts_worker};
}

void autoscaler::note_end(int slot) { ++ended_[slot]; }

std::vector<int> autoscaler::poll() {
  std::vector<int> freed;
  for (const int slot : busy_) {
    if (ended_[slot] != 0) set_load(slot, loads_[slot] - std::exchange(ended_[slot], 0));
    if (loads_[slot] == 0) freed.push_back(slot);
  }
  for (const int slot : freed) free_.insert(busy_.extract(slot));
  return freed;
}

void autoscaler::set_load(int slot, int load) {
  if (loads_[slot] >= limit_) full_.erase({loads_[slot], slot});
  loads_[slot] = load;
  if (load >= limit_) full_.emplace(load, slot);
  if (load > 0 && load < limit_) {
    under_limit_.insert(slot);
  } else {
    under_limit_.erase(slot);
  }
}

}  // namespace medusa::eval
