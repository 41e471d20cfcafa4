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

// Returns the seconds since then, or 0 if that time has not come.
[[nodiscard]] std::uint64_t age_of(std::uint64_t unix_time);

// What can be told of a file that cannot be read.
struct file_facts {
  std::uint64_t bytes = 0;
  std::uint64_t modified = 0;  // Unix time
};

[[nodiscard]] file_facts facts_of(const std::string& path);
// Labels and texts that show the archive's command and software. An earlier release's archive has none.
[[nodiscard]] std::vector<std::pair<const char*, std::string>> origin_rows(const archive& opened);

// Both return failure_status if a file cannot be read, after they have listed it with the others.
int print_listing(const std::string& folder, const std::vector<std::string>& paths);
int print_json(const options& chosen);
void print_dot(const options& chosen);

}  // namespace medusa::cli
