// Records what the program has declared when a stage begins: its config, its named buffers and its bound
// events.
//
// An engine may have thousands of names, and add some between any two of thousands of stages. So only what
// has changed since the previous stage is looked at, and a long list is stored as the changes since its last
// record.
#pragma once

#include <map>
#include <set>

#include "runtime/declarations.hpp"
#include "runtime/memory/memory_baseline.hpp"
#include "serialization/chunks.hpp"

namespace medusa {

class declaration_recorder {
 public:
  declaration_recorder(declarations& declared, const memory_baseline& baseline, chunk_sink& chunks)
      : declared_(declared), baseline_(baseline), chunks_(chunks) {}

  // Call when a stage begins. `changed_memory` is what the baseline's `advance` has just returned.
  void update(const std::vector<range>& changed_memory);

  // The functions below describe the process as it was at the last `update`.
  [[nodiscard]] const chunk_id& config() const { return config_.last; }
  [[nodiscard]] const chunk_id& names() const { return names_.last; }
  // These two return the name that sorts first, or an empty string if there is none.
  [[nodiscard]] std::string name_of_allocation(std::uint64_t address) const;
  [[nodiscard]] std::string name_of_event(CUevent event) const;

 private:
  // The records of one list, each of which is whole or holds the changes since the one before.
  struct record_chain {
    chunk_id last;
    std::set<std::string> changed_keys;  // since `last`
    std::size_t changes_since_whole = 0;

    [[nodiscard]] bool is_up_to_date() const { return last != chunk_id{} && changed_keys.empty(); }
    // Decides how the next record is stored, for a list that now has `size` entries.
    [[nodiscard]] bool choose_whole(std::size_t size);
  };

  struct known_name {
    range addresses;
    std::uint64_t allocation = 0;  // the address of the allocation that holds it; 0 if the name is not listed
  };

  void update_config();
  void update_names(const std::vector<range>& changed_memory);
  void update_name(const std::string& name);
  void update_events();

  declarations& declared_;
  const memory_baseline& baseline_;
  chunk_sink& chunks_;
  record_chain config_;
  record_chain names_;
  std::map<std::string, known_name> known_names_;
  std::set<std::pair<std::uint64_t, std::string>> names_by_address_;
  std::set<std::pair<std::uint64_t, std::string>> names_by_allocation_;  // only the listed names
  std::map<std::string, CUevent> events_;
  std::set<std::pair<CUevent, std::string>> names_by_event_;
};

}  // namespace medusa
