// What the commands do for an unstaged program: one that makes no Medusa calls, and so has no stages. Each
// graph that it instantiates is recorded in place of a stage.
#pragma once

#include "cli/start.hpp"
#include "serialization/archive.hpp"

namespace medusa::cli {

// Returns the processes that instantiated graphs, and numbers them as ranks, in an order that the next start
// will repeat. Throws if there are none.
[[nodiscard]] std::vector<const process_story*> number_processes(stories& recorded);

// Throws if the archive holds nothing that a start could use.
void require_usable_graphs(const index_record& index);
// Throws unless the checking start, which is capture's second, could use the archive.
void check_second_start(const stories& second);
// Logs capture's summary: the graphs that were saved, and the time that they save. `second` holds the
// processes of the checking start, and is null if there was none.
void log_graphs(const index_record& index, const stories* second);

// Prints one process's part of `medusa inspect`. Unless `lists_all` is set, many saved graphs share a line.
void print_process(const archive& opened, const rank_record& process, bool lists_all);
[[nodiscard]] std::string processes_text(std::size_t count);

}  // namespace medusa::cli
