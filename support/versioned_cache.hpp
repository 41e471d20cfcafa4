#pragma once

#include <cstdint>
#include <map>
#include <mutex>

namespace medusa {

// A cache whose entries are valid while a version counter is unchanged. Safe on several threads.
template <typename Key, typename Value>
class versioned_cache {
 public:
  // Returns the cached value, or else calls `ask` and caches its result. Another `version` than in the
  // previous call clears the cache first.
  [[nodiscard]] Value get(std::uint64_t version, const Key& key, auto ask) {
    const std::lock_guard lock(mutex_);
    if (version != version_) answers_.clear();
    version_ = version;
    const auto found = answers_.find(key);
    return found != answers_.end() ? found->second : answers_.emplace(key, ask()).first->second;
  }

 private:
  std::mutex mutex_;
  std::uint64_t version_ = 0;
  std::map<Key, Value> answers_;
};

}  // namespace medusa
