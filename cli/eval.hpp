// `medusa eval`, as docs/evaluation.md describes it.
#pragma once

#include <string>
#include <vector>

namespace medusa::cli {

// `arguments` are those after "eval". Returns the exit status, or throws an error.
int evaluate(std::vector<std::string> arguments);

}  // namespace medusa::cli
