// What the program has said of itself through the C API.
#pragma once

#include <map>
#include <mutex>

#include "runtime/driver/driver.hpp"
#include "runtime/ranks/ranks.hpp"
#include "serialization/records.hpp"

namespace medusa {

struct declarations {
  // Held for each call of the C API. The program's all-gather runs under it, and may call the API.
  std::recursive_mutex mutex;
  std::map<std::string, std::string> config;
  std::map<std::string, range> buffers;
  std::map<std::string, CUevent> events;
  range_set weights;
  rank_group ranks;
  // Moves with each change to the config or the buffers, so that a thousand stages compare them once.
  std::uint64_t version = 1;

  // The program's arguments, if it has set no config.
  [[nodiscard]] config_record effective_config() const;
};

}  // namespace medusa
