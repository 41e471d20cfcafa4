// The values and conditions of restored stages, as medusa_get_value returns them. Safe on several threads.
//
// A value can be as large as a compile cache. So large values that the program has not asked for are dropped
// when it is ready, and read from the archive again if it asks later.
#pragma once

#include <mutex>
#include <optional>
#include <unordered_map>

#include "restore/archive/restored_stage.hpp"
#include "serialization/chunks.hpp"

namespace medusa {

class restored_values {
 public:
  explicit restored_values(const chunk_source& chunks) : chunks_(chunks) {}

  // Moves the bytes of the stage's values out of `stage`.
  void add_stage(restored_stage& stage);
  // The stage's keys are no longer found.
  void withdraw(const stage_record& stage);
  // Returns nothing for an unknown key. The bytes stay valid until the process ends. It throws if a dropped
  // value cannot be read again.
  [[nodiscard]] std::optional<std::string_view> get(const std::string& key);
  void drop_unused();

 private:
  struct value {
    std::optional<std::string> bytes;  // empty once they are dropped
    bool is_handed_out = false;
    // What reading a large value again takes. The patches' targets are plain addresses.
    blob stored;
    std::vector<patch> patches;
  };
  using by_key = std::unordered_map<std::string, value>;

  const chunk_source& chunks_;
  std::mutex mutex_;
  by_key values_;
  std::vector<by_key::node_type> withdrawn_;  // the program may still point into these
};

}  // namespace medusa
