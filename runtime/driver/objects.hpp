// The program and its shared libraries, and how they are recognised in a later start.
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
// Whether anything is mapped there. With unified addressing the driver's device memory is, without access.
[[nodiscard]] bool is_mapped(std::uint64_t address);
[[nodiscard]] range_set mapped_ranges();
[[nodiscard]] std::string program_path();
[[nodiscard]] std::string file_name(const std::string& path);

// Empty unless an object with this path is loaded, and has one.
[[nodiscard]] std::string loaded_build_id(const std::string& path);
// Of the loaded object with this path if there is one, and else of the file. Throws if it is unreadable.
[[nodiscard]] std::string file_id(const std::string& path);
[[nodiscard]] file_record describe_file(const std::string& path);

// Whether it has no build id. If so, `identify_early` spares a later `file_id` the reading of a large file.
[[nodiscard]] bool is_known_by_contents(const file_record& recorded);
void identify_early(const file_record& recorded) noexcept;

}  // namespace medusa
