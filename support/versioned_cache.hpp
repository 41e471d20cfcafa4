#pragma once

#include <cstdint>
#include <map>
#include <mutex>

namespace medusa {

// Keeps answers for as long as the version of whatever they rest on stays the same. Safe on several threads.
template <typename Key, typename Value>
class versioned_cache {
 public:
  // Nothing is kept if `ask` throws.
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
