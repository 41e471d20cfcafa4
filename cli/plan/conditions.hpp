// What the command can tell about a start before the program runs, to decide which parts of a plan apply.
#pragma once

#include <string>
#include <vector>

namespace medusa::cli {

// The values that the command's arguments give: the word itself, or what follows the `=` in it.
[[nodiscard]] std::vector<std::string> argument_values(const std::vector<std::string>& command);

// The values among the arguments and the environment that look like secrets.
[[nodiscard]] std::vector<std::string> secrets_of(const std::vector<std::string>& command);

// The driver's release and the GPUs' models, as the kernel module lists them. Asking CUDA would take a
// second.
[[nodiscard]] std::string installed_gpus(const std::string& driver_folder = "/proc/driver/nvidia");

}  // namespace medusa::cli
