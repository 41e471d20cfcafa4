// The software that an archive was captured with, and how to tell without a start that it has changed.
//
// Each file_record's `id` says how it is compared:
//   build-id HEX, contents HEX   as file_id gives them
//   size N                       an installed source file, of which there are thousands, or a huge library
//   packages NAME-VERSION ...    a folder in which Python packages are installed
//   weights HEX                  a model's folder or file, known by its weights' sizes and a few samples
#pragma once

#include <map>

#include "serialization/origin.hpp"

namespace medusa {

enum class id_kind { whole, size, packages, weights };

inline constexpr const char* python_name = "python3";

// Finds a program as a shell would. Returns an empty string if there is none.
[[nodiscard]] std::string find_program(const std::string& name);

// Returns an empty string if there is nothing to read at the path.
[[nodiscard]] std::string software_id(const std::string& path, id_kind kind);
// Returns each package's version by its name. It is empty for a record of another kind.
[[nodiscard]] std::map<std::string, std::string> packages_of(const file_record& folder);
// Returns the program and the libraries that the archive's stages name, each once. The program is first.
[[nodiscard]] std::vector<file_record> files_of_stages(const archive& opened);

// Compares origins with this machine's files, and looks at each file only once.
class installed_software {
 public:
  // `program` is the file that the command's first word names, or empty if that is not known.
  explicit installed_software(std::string program) : program_(std::move(program)) {}

  // Returns a sentence for each difference, the most telling first.
  [[nodiscard]] std::vector<std::string> changes_since(const origin_record& origin);

 private:
  [[nodiscard]] const std::string& id_at(const std::string& path, id_kind kind);
  [[nodiscard]] const std::string& id_now(const file_record& recorded, const std::string& program);

  std::string program_;
  std::map<std::pair<std::string, id_kind>, std::string> ids_;
};

}  // namespace medusa
