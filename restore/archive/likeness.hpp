// Ranks a folder's archives by how like a start their origins are.
//
// An archive is chosen at the first allocation, before the program has set its config. So the choice rests on
// the command and the software, and is only a guess: the checks of each stage still decide what restores.
#pragma once

#include "restore/archive/software.hpp"
#include "serialization/archive_folder.hpp"

namespace medusa {

// `medusa run` ranks the archives once, and hands the order to the command's processes in this variable.
inline constexpr const char* archive_order_variable = "MEDUSA_ARCHIVE_ORDER";

// What is known of a start before it runs.
struct start_request {
  word_list command;    // as it was given
  std::string program;  // the file that its first word names, or empty
  // The words are one process's own, and not those of the command that started it. They then say something
  // only where they equal the end of an archive's command.
  bool is_one_process = false;
};

// The origin of an archive, and how far its command is from a start's.
struct known_origin {
  origin_record record;
  bool is_stored = false;  // earlier releases stored none, and `record` is then empty
  // Nothing if the archive has no origin, and does not show that it was made from this command.
  std::optional<command_distance> distance;
};

// Throws damaged_archive.
[[nodiscard]] known_origin origin_for(const archive& opened, const start_request& request);
// Returns a sentence for each difference between the archive's software and this machine's.
[[nodiscard]] std::vector<std::string> software_changes(const archive& opened, const known_origin& origin,
                                                        installed_software& software);

// Smaller is better. All parts of a capture on several hosts have the same, so that its ranks choose alike.
struct unlikeness {
  std::size_t operands = 0;
  std::size_t options = 0;
  std::size_t software = 0;
  auto operator<=>(const unlikeness&) const = default;
};

// Sorts the archives, the likeliest first, and returns the unlikeness of each. Equal ones keep their order.
std::vector<unlikeness> sort_by_likeness(std::vector<listed_archive>& archives, const start_request& request);

// Returns the value of `archive_order_variable` for archives in this order.
[[nodiscard]] std::string order_text(const std::vector<listed_archive>& archives);
// For a process of a start. It sorts complete captures first, and then as that variable says. Without the
// variable, it ranks the archives by the process's own arguments.
void sort_for_this_process(std::vector<listed_archive>& archives);

}  // namespace medusa
