// Files and folders for tests.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace medusa::testing {

// A path in the build tree or GPU bundle that holds this program, such as "bin/medusa".
[[nodiscard]] std::string built(std::string_view relative);

[[nodiscard]] std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view contents);

class temporary_folder {
 public:
  temporary_folder();
  ~temporary_folder();
  temporary_folder(const temporary_folder&) = delete;
  temporary_folder& operator=(const temporary_folder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::string operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace medusa::testing
