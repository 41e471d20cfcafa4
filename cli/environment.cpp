#include "cli/environment.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "support/error.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::cli {

namespace fs = std::filesystem;

void set_variable(const char* name, const std::string& value) {
  if (setenv(name, value.c_str(), 1) != 0) fail_with_errno(fmt::format("cannot set {}", name));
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

bool make_own_folder(const std::string& path) {
  if (mkdir(path.c_str(), 0755) == 0) (void)chmod(path.c_str(), 0755);
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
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
