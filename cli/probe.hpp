// The probe is the shell command that --probe gives. Capture runs it once each start of the program is ready,
// and compares its output between the starts.
#pragma once

#include <string>

#include "cli/commands.hpp"
#include "cli/process_tree.hpp"

namespace medusa::cli {

// Runs the probe, and returns its standard output. If the probe fails or takes too long, this logs the end of
// its output and throws. `folder` is for temporary files. `activity` is "recording" or "checking", for
// messages.
[[nodiscard]] std::string run_probe(const options& chosen, process_tree& tree, const std::string& folder,
                                    const char* activity);

// Shows where two outputs begin to differ: `"...abc" and "...abd"`.
[[nodiscard]] std::string first_difference(std::string_view first, std::string_view second);

// Throws unless two normal starts gave the same output.
void require_repeatable_probe(const std::string& first, const std::string& second);

}  // namespace medusa::cli
