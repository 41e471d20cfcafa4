// The files that come with this program, and the environment that makes another program load them.
#pragma once

#include <string>
#include <vector>

namespace medusa::cli {

// These throw if the file is not where this program's own path says.
[[nodiscard]] std::string library_path();
[[nodiscard]] std::string emulator_folder_for_loader();

// These change this process's environment, which the programs that it starts inherit.
void set_variable(const char* name, const std::string& value);
void preload_library();
void put_emulator_on_library_path();

[[nodiscard]] std::string absolute_path(const std::string& path);
// TMPDIR, or else /tmp.
[[nodiscard]] std::string temporary_root();

// Replaces this process with the command. If that fails, it logs why and returns the status that a shell
// would.
[[nodiscard]] int execute(std::vector<std::string> command);

}  // namespace medusa::cli
