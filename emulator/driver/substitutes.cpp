#include "emulator/driver/substitutes.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <map>

#include "emulator/driver/errors.hpp"
#include "emulator/driver/image.hpp"

namespace medusa::emulator {
namespace {

using names_by_portable_name = std::map<std::string, std::vector<std::string_view>>;

// nvcc names an anonymous namespace after the file's path and more, so two builds disagree.
// Returns the name without those parts, which are a length and then that many characters.
std::string portable_name(std::string_view name) {
  std::string kept;
  for (std::size_t at = 0; (at = name.find("_GLOBAL__N_")) != std::string_view::npos;) {
    const std::size_t digits =
        std::min<std::size_t>(at - (name.find_last_not_of("0123456789", at - 1) + 1), 3);
    const std::size_t length =
        std::strtoul(std::string(name.substr(at - digits, digits)).c_str(), nullptr, 10);
    if (length == 0) break;
    kept.append(name.substr(0, at - digits));
    name.remove_prefix(std::min(at + length, name.size()));
  }
  return kept.append(name);
}

std::vector<std::filesystem::path> ptx_files(const char* directory) {
  std::error_code error;
  std::vector<std::filesystem::path> paths;
  for (const auto& entry : std::filesystem::directory_iterator(directory, error)) {
    if (entry.path().extension() == ".ptx") paths.push_back(entry.path());
  }
  if (error) {
    fail_aloud(CUDA_ERROR_FILE_NOT_FOUND,
               fmt::format("cannot read MEDUSA_EMULATOR_PTX_DIRECTORY, {}: {}", directory, error.message()));
  }
  std::ranges::sort(paths);
  return paths;
}

// Appends the file if it has any of `wanted`, under the image's names, and removes those.
// Kernels that differ only in their anonymous namespaces cannot be told apart, so they are left.
void take_kernels(std::string_view file, names_by_portable_name& wanted, std::string& text) {
  const char* copied = file.data();
  bool used = false;
  for (const std::string_view name : kernels_in(file)) {
    const auto found = wanted.find(portable_name(name));
    if (found == wanted.end() || found->second.size() > 1) continue;
    text.append(copied, name.begin()).append(found->second[0]);
    copied = name.end();
    wanted.erase(found);
    used = true;
  }
  if (used) text.append(copied, file.end()).push_back('\n');
}

}  // namespace

std::optional<std::string> substitute_ptx(const cubin& code) {
  const char* const directory = std::getenv("MEDUSA_EMULATOR_PTX_DIRECTORY");
  if (directory == nullptr || *directory == '\0') return std::nullopt;
  names_by_portable_name alike;
  for (const std::string& name : code.kernels) alike[portable_name(name)].push_back(name);
  std::string text;
  for (const std::filesystem::path& path : ptx_files(directory))
    take_kernels(read_image_file(path.c_str()), alike, text);
  text += fmt::format(".version 8.0\n.target sm_{}\n.address_size 64\n", code.architecture);
  for (const auto& [portable, names] : alike) {
    for (const std::string_view name : names) text += fmt::format(".entry {}() {{ machine_code; }}\n", name);
  }
  return text;
}

}  // namespace medusa::emulator
