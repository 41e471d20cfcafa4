// This process's variables and folders, and replacing this process with another program.
#pragma once

#include <string>
#include <vector>

namespace medusa::cli {

// Sets an environment variable, which the programs that this process starts will inherit.
void set_variable(const char* name, const std::string& value);

[[nodiscard]] std::string absolute_path(const std::string& path);
// The folder for temporary files: TMPDIR, or else /tmp.
[[nodiscard]] std::string temporary_root();
// Makes the folder if it is missing. Returns whether it is one that all can read and only this user can
// write.
[[nodiscard]] bool make_own_folder(const std::string& path);

// Replaces this process with the command. If that fails, it logs why and returns the status that a shell
// would give, which is 126 or 127.
[[nodiscard]] int execute(std::vector<std::string> command);

}  // namespace medusa::cli
