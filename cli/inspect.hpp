// What the forms of `medusa inspect` share.
#pragma once

#include <string>
#include <vector>

#include "cli/commands.hpp"
#include "serialization/archive.hpp"

namespace medusa::cli {

[[nodiscard]] bool is_folder(const std::string& path);
// The file, or the folder's archives. With --rank, a folder's archives that lack that rank are left out.
// Throws if none is left.
[[nodiscard]] std::vector<std::string> archives_at(const options& chosen);
// Prints a line for each of a folder's archives whose capture lacks other hosts' ranks.
void print_incomplete_captures(const std::string& path);
// All of them, or the one of --rank. Throws if the archive lacks that one.
[[nodiscard]] std::vector<const rank_record*> chosen_ranks(const archive& opened, const options& chosen);

// Bytes of the file. A chunk counts once.
struct stored_sizes {
  std::uint64_t graphs = 0;
  std::uint64_t images = 0;
  std::uint64_t contents = 0;  // and values
  std::uint64_t other = 0;
  std::uint64_t nodes = 0;  // a count, of all ranks
};

[[nodiscard]] stored_sizes measure(const archive& opened);
[[nodiscard]] std::string date_text(std::uint64_t unix_time);

void print_json(const options& chosen);
void print_dot(const options& chosen);

}  // namespace medusa::cli
