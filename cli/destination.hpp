// Where `medusa capture` writes: a file, or a folder that other machines and hosts may share.
#pragma once

#include <set>
#include <string>

#include "serialization/records.hpp"
#include "support/file.hpp"

namespace medusa::cli {

// For use under supervise().
class destination {
 public:
  // Throws if it cannot be written, so that no start is wasted.
  explicit destination(const std::string& given);

  // The folder that the archive will be in.
  [[nodiscard]] std::string folder() const;
  // The archive's name in that folder if the user has chosen it, or else an empty string.
  [[nodiscard]] std::string chosen_name() const;

  // Writes a copy of `candidate`, whose index this is, and returns its path.
  std::string publish(const file& candidate, const index_record& index) const;
  // Removes from a folder the earlier captures that the published archive replaces. If the new capture still
  // lacks other hosts' ranks, it says so.
  void tidy_up(const std::string& published) const;

 private:
  std::string given_;
  bool is_folder_ = false;
  std::set<std::uint64_t> earlier_captures_;  // the ids of those that were in the folder at the beginning
};

}  // namespace medusa::cli
