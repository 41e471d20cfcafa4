// What the commands do for a program with no Medusa calls, whose graphs are recorded in place of stages.
#pragma once

#include "cli/start.hpp"
#include "serialization/archive.hpp"

namespace medusa::cli {

// Those that instantiated graphs, numbered as ranks in an order that the next start repeats. Throws if none
// did.
[[nodiscard]] std::vector<const process_story*> number_processes(stories& recorded);

// Throws if the archive holds nothing that a start could use.
void require_usable_graphs(const index_record& index);
// Throws unless the second start could use the archive.
void check_second_start(const stories& second);
// `second` is null if there was no second start.
void log_graphs(const index_record& index, const stories* second);

void print_process(const archive& opened, const rank_record& process);
[[nodiscard]] std::string processes_text(std::size_t count);

}  // namespace medusa::cli
