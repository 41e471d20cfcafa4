// The commands that `medusa eval --engine NAME` runs for a stock engine.
#pragma once

#include <string>
#include <vector>

#include "evaluation/live/engine.hpp"

namespace medusa::eval {

[[nodiscard]] std::vector<std::string> stock_engine_names();

// Fills in a command for each mode of `settings.stock_engine`, and the capture that makes `settings.archive`.
// `medusa` is the shell word that runs that command.
void add_stock_commands(engine_settings& settings, const std::string& medusa);

}  // namespace medusa::eval
