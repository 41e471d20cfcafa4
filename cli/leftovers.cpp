#include "cli/leftovers.hpp"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <vector>

#include "cli/environment.hpp"
#include "support/error.hpp"

namespace medusa::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* claim_name = "/in-use";

std::vector<std::string> paths_matching(const std::string& folder, const char* pattern) {
  std::vector<std::string> paths;
  std::error_code problem;
  for (fs::directory_iterator each(folder, problem); each != fs::directory_iterator();
       each.increment(problem)) {
    if (fnmatch(pattern, each->path().filename().c_str(), 0) == 0) paths.push_back(each->path());
  }
  return paths;
}

// Returns the locked file if it has no owner.
descriptor take_over(const std::string& path) {
  descriptor opened(open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  return opened && lock_if_free(opened, path) ? std::move(opened) : descriptor();
}

}  // namespace

bool lock_if_free(const descriptor& opened, const std::string& path) {
  if (flock(opened.get(), LOCK_EX | LOCK_NB) != 0) return false;
  // A holder removes its file before it lets go.
  struct stat own{};
  struct stat named{};
  if (fstat(opened.get(), &own) == 0 && stat(path.c_str(), &named) == 0 && own.st_ino == named.st_ino)
    return true;
  errno = ESTALE;
  return false;
}

void remove_leftovers_in(const std::string& folder) {
  for (const char* pattern : {".medusa-????????????????.tmp", ".medusa-????????????????.lock"}) {
    for (const std::string& path : paths_matching(folder, pattern)) {
      if (const descriptor locked = take_over(path)) unlink(path.c_str());
    }
  }
  // Hosts meet on volumes that have no locks too, so only their marks' age shows that they have gone.
  for (const char* pattern : {".medusa-capture-????????????????", ".medusa-head"}) {
    for (const std::string& path : paths_matching(folder, pattern)) {
      std::error_code problem;
      const fs::file_time_type changed = fs::last_write_time(path, problem);
      if (!problem && changed < fs::file_time_type::clock::now() - std::chrono::hours(24))
        fs::remove_all(path, problem);
    }
  }
}

// The file gets its name only once it is locked, so a folder that is being claimed never looks abandoned.
file claim_temporary_folder(const std::string& folder) {
  file claim(folder + "/claim", O_RDWR | O_CREAT, 0600);
  if (flock(claim.number(), LOCK_EX | LOCK_NB) == 0 &&
      std::rename(claim.path().c_str(), (folder + claim_name).c_str()) != 0)
    fail_with_errno("cannot rename " + claim.path());
  return claim;
}

void remove_abandoned_temporary_folders() {
  for (const std::string& folder : paths_matching(temporary_root(), "medusa-????????????????")) {
    struct stat status{};
    if (lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid())
      continue;
    std::error_code ignored;
    if (const descriptor locked = take_over(folder + claim_name)) fs::remove_all(folder, ignored);
  }
}

}  // namespace medusa::cli
