// What the program has said of itself through the C API.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "runtime/driver/driver.hpp"
#include "runtime/ranks/ranks.hpp"
#include "serialization/records.hpp"

namespace medusa {

// Values by key. It remembers which keys have changed, so that a stage need not look at all the others.
template <typename Value>
class declared_values {
 public:
  void set(const std::string& key, const Value& value) {
    const auto [entry, is_new] = values_.try_emplace(key, value);
    if (is_new || std::exchange(entry->second, value) != value) changed_.insert(key);
  }

  [[nodiscard]] const std::map<std::string, Value>& all() const { return values_; }
  // Returns null if the key has not been set.
  [[nodiscard]] const Value* find(const std::string& key) const {
    const auto found = values_.find(key);
    return found == values_.end() ? nullptr : &found->second;
  }
  // Returns the keys that have changed since the previous call.
  [[nodiscard]] std::set<std::string> take_changed_keys() { return std::exchange(changed_, {}); }

 private:
  std::map<std::string, Value> values_;
  std::set<std::string> changed_;
};

struct declarations {
  // Held for each call of the C API. The program's all-gather runs under it, and may call the API.
  std::recursive_mutex mutex;
  declared_values<std::string> config;
  declared_values<range> buffers;
  declared_values<CUevent> events;
  range_set weights;
  rank_group ranks;

  // The program's arguments, if it has set no config.
  [[nodiscard]] config_record effective_config() const;
};

}  // namespace medusa
