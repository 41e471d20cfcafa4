// Runs the shell command of --probe, which asks a ready start for an answer.
#pragma once

#include <string>

#include "cli/commands.hpp"
#include "cli/process_tree.hpp"

namespace medusa::cli {

// Returns the probe's standard output. Throws, with the end of all that it printed, if it fails or takes too
// long. Its output is kept in `folder` meanwhile. `activity` is "recording" or "checking".
[[nodiscard]] std::string run_probe(const options& chosen, process_tree& tree, const std::string& folder,
                                    const char* activity);

// Shows where two outputs begin to differ: `"...abc" and "...abd"`.
[[nodiscard]] std::string first_difference(std::string_view first, std::string_view second);

// Throws unless two normal starts gave the same output.
void require_repeatable_probe(const std::string& first, const std::string& second);

}  // namespace medusa::cli
