// Where `medusa capture` writes: a file, or a folder that other machines and hosts may share.
#pragma once

#include <set>
#include <string>

#include "serialization/origin.hpp"
#include "support/file.hpp"

namespace medusa::cli {

// For use under supervise().
class destination {
 public:
  // Throws if it cannot be written, so that no start is wasted. It removes what killed captures left there.
  explicit destination(const std::string& given);

  // The folder that the archive will be in.
  [[nodiscard]] std::string folder() const;
  // The archive's name in that folder if the user has chosen it, or else an empty string.
  [[nodiscard]] std::string chosen_name() const;

  // Writes a copy of `candidate`, whose index and origin these are, and returns its path.
  std::string publish(const file& candidate, const index_record& index, const origin_record& origin) const;
  // Removes from a folder the earlier captures of the same command and software. `program` is the command's.
  // If the new capture still lacks other hosts' ranks, it says so.
  void tidy_up(const std::string& published, const origin_record& origin, const std::string& program) const;

 private:
  std::string given_;
  bool is_folder_ = false;
  std::set<std::string> earlier_archives_;  // marks of those that were in the folder at the beginning
};

}  // namespace medusa::cli
