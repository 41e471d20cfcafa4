#include "cli/installation.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <optional>

#include "support/digest.hpp"
#include "support/error.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* library_name = "libmedusa.so";
constexpr const char* emulator_folder = "medusa/emulator";

std::string library_folder() {
  std::error_code problem;
  const fs::path program = fs::read_symlink("/proc/self/exe", problem);
  if (problem) fail("cannot find this program's own path: /proc/self/exe: {}", problem.message());
  return program.parent_path().parent_path() / "lib";
}

std::string installed(const std::string& name) {
  const std::string path = library_folder() + '/' + name;
  if (access(path.c_str(), R_OK) != 0) fail_with_errno("Medusa's installation is incomplete: " + path);
  return path;
}

// The loader splits its lists at spaces, colons and semicolons, expands $NAME, and has no quoting.
bool loader_can_take(const std::string& path) { return path.find_first_of(" :;$") == std::string::npos; }

// The link stays, because the program's children load through it for as long as they start.
std::optional<std::string> link_to(const std::string& target, const std::string& root) {
  const std::string folder = fmt::format("{}/medusa-links-{}", root, geteuid());
  if (!loader_can_take(folder)) return std::nullopt;
  // Others may follow the link, since a program may change its user. Only this user may choose where it
  // leads.
  if (mkdir(folder.c_str(), 0755) == 0) (void)chmod(folder.c_str(), 0755);
  struct stat status{};
  if (lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
      (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    return std::nullopt;
  }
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
  // With nowhere to write, an open descriptor serves for as long as this process lives and keeps it.
  const int number = open(folder.c_str(), O_PATH | O_DIRECTORY);
  if (number < 0) fail_with_errno("cannot open " + folder);
  return fmt::format("/proc/{}/fd/{}", getpid(), number);
}

}  // namespace

std::string library_path() { return installed(library_name); }

std::string emulator_folder_for_loader() {
  (void)installed(std::string(emulator_folder) + "/libcuda.so.1");
  return library_folder_for_loader() + '/' + emulator_folder;
}

void set_variable(const char* name, const std::string& value) {
  if (setenv(name, value.c_str(), 1) != 0) fail_with_errno(fmt::format("cannot set {}", name));
}

void preload_library() {
  (void)library_path();
  // The user's own come first, as a sanitizer's runtime must. Another copy of Medusa would hook this one.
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

void put_emulator_on_library_path() {
  // An empty entry would stand for the current folder.
  const std::string others = settings::text("LD_LIBRARY_PATH");
  set_variable("LD_LIBRARY_PATH", emulator_folder_for_loader() + (others.empty() ? "" : ':' + others));
}

std::string absolute_path(const std::string& path) {
  std::error_code problem;
  const fs::path result = fs::absolute(path, problem);
  if (problem) fail("cannot find where {} is: {}", in_quotes(path), problem.message());
  return result;
}

std::string temporary_root() {
  const std::string chosen = settings::text("TMPDIR");
  return chosen.empty() ? "/tmp" : absolute_path(chosen);
}

int execute(std::vector<std::string> command) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  execvp(command.front().c_str(), words.data());
  const int number = errno;
  log_line(fmt::format("cannot run {}: {}", in_quotes(command.front()), std::strerror(number)));
  return number == ENOENT ? 127 : 126;
}

}  // namespace medusa::cli
