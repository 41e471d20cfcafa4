#include "cli/installation.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <optional>

#include "cli/environment.hpp"
#include "support/digest.hpp"
#include "support/error.hpp"
#include "support/settings.hpp"

namespace medusa::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* library_name = "libmedusa.so";
constexpr const char* open_log_name = "medusa/libmedusa-files.so";
constexpr const char* python_folder = "medusa/python";
constexpr const char* emulator_folder = "medusa/emulator";

std::string library_folder() { return fs::path(program_folder()).parent_path() / "lib"; }

std::string installed(const std::string& name) {
  const std::string path = library_folder() + '/' + name;
  if (access(path.c_str(), R_OK) != 0) fail_with_errno("Medusa's installation is incomplete: " + path);
  return path;
}

// Throws if a part that small installations leave out is missing. `option` is the CMake option that builds
// it.
void require_optional_part(const std::string& path, const char* need, const char* option) {
  if (access(path.c_str(), F_OK) == 0) return;
  fail(
      "{} {}, which this installation leaves out. With pip, uninstall medusa-cuda-runtime and install "
      "medusa-cuda in its place. With CMake, build with {}=ON",
      need, path, option);
}

// The dynamic loader splits LD_PRELOAD and LD_LIBRARY_PATH at spaces, colons and semicolons, expands $NAME,
// and has no quoting.
bool loader_can_take(const std::string& path) { return path.find_first_of(" :;$") == std::string::npos; }

// Makes a symbolic link to `target` under `root`, with a path that the loader can take. Returns nothing if it
// cannot. The link is never removed, because the program may start children at any time, which load through
// it.
std::optional<std::string> link_to(const std::string& target, const std::string& root) {
  const std::string folder = fmt::format("{}/medusa-links-{}", root, geteuid());
  if (!loader_can_take(folder)) return std::nullopt;
  // Other users must be able to follow the link, since a program may change its user. They must not be able
  // to replace it, since it decides which code is loaded.
  if (!make_own_folder(folder)) return std::nullopt;
  const std::string link = folder + '/' + digest_of(target).hex();
  std::error_code problem;
  fs::create_symlink(target, link, problem);
  return fs::read_symlink(link, problem) == target ? std::optional(link) : std::nullopt;
}

std::string library_folder_for_loader() {
  std::string folder = library_folder();
  if (loader_can_take(folder)) return folder;
  for (const std::string& root : {temporary_root(), std::string("/tmp"), std::string("/dev/shm")}) {
    if (const std::optional<std::string> link = link_to(folder, root)) return *link;
  }
  // No folder is writable, so name the folder by an open descriptor. That path is valid for as long as this
  // process lives and keeps the descriptor open.
  const int number = open(folder.c_str(), O_PATH | O_DIRECTORY);
  if (number < 0) fail_with_errno("cannot open " + folder);
  return fmt::format("/proc/{}/fd/{}", getpid(), number);
}

// Adds no colon to an empty list, because an empty entry stands for the current folder.
void put_first(const char* variable, const std::string& folder) {
  const std::string others = settings::text(variable);
  set_variable(variable, folder + (others.empty() ? "" : ':' + others));
}

}  // namespace

std::string program_folder() {
  std::error_code problem;
  const fs::path program = fs::read_symlink("/proc/self/exe", problem);
  if (problem) fail("cannot find this program's own path: /proc/self/exe: {}", problem.message());
  return program.parent_path();
}

std::string evaluation_program() {
  const std::string path = program_folder() + "/medusa-evaluation";
  require_optional_part(path, "`medusa eval` needs the program", "MEDUSA_BUILD_EVALUATION");
  return path;
}

std::string library_path() { return installed(library_name); }

std::string self_test_program() { return installed("medusa/self-test"); }

std::string emulator_folder_for_loader() {
  require_optional_part(library_folder() + '/' + emulator_folder + "/libcuda.so.1",
                        "--emulate needs the emulator", "MEDUSA_BUILD_EMULATOR");
  return library_folder_for_loader() + '/' + emulator_folder;
}

void preload_library() {
  (void)library_path();
  // The user's preloads stay in front, where a sanitizer's runtime has to be. Any other copy of libmedusa.so
  // is dropped, because the two copies would hook each other.
  const std::string others = settings::text("LD_PRELOAD");
  std::string list;
  for (std::size_t start = 0; start < others.size();) {
    const std::size_t end = std::min(others.find_first_of(" :", start), others.size());
    const std::string entry = others.substr(start, end - start);
    if (!entry.empty() && fs::path(entry).filename() != library_name) list += entry + ':';
    start = end + 1;
  }
  set_variable("LD_PRELOAD", list + library_folder_for_loader() + '/' + library_name);
}

void preload_open_log() {
  (void)installed(open_log_name);
  set_variable("LD_PRELOAD",
               settings::text("LD_PRELOAD") + ':' + library_folder_for_loader() + '/' + open_log_name);
}

void put_emulator_on_library_path() { put_first("LD_LIBRARY_PATH", emulator_folder_for_loader()); }

void put_start_plan_on_python_path() {
  (void)installed(std::string(python_folder) + "/sitecustomize.py");
  put_first("PYTHONPATH", library_folder_for_loader() + '/' + python_folder);
}

}  // namespace medusa::cli
