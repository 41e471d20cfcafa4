// The program and its shared objects, and the ids by which a later start recognises them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "serialization/records.hpp"

namespace medusa {

struct loaded_object {
  std::string path;
  std::uint64_t base = 0;
  bool writable = false;  // at the address that was asked about
};

[[nodiscard]] std::optional<loaded_object> object_at(const void* address);
[[nodiscard]] std::vector<std::string> loaded_object_paths();
[[nodiscard]] std::string program_path();
[[nodiscard]] std::string file_name(const std::string& path);

// Returns the build id of the loaded object with this path. Empty if it is not loaded or has none.
[[nodiscard]] std::string loaded_build_id(const std::string& path);
// Returns the file's build id, or else a digest of its contents. It prefers the loaded object to the file on
// disk. Throws if the file cannot be read.
[[nodiscard]] std::string file_id(const std::string& path);
[[nodiscard]] file_record describe_file(const std::string& path);

// Whether the recorded file had no build id. If so, `identify_early` computes the digest of the loaded file
// of that name in advance, so that a later `file_id` need not read a large file.
[[nodiscard]] bool is_known_by_contents(const file_record& recorded);
void identify_early(const file_record& recorded) noexcept;

}  // namespace medusa
