#include "cli/plan/cache_placing.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <filesystem>

#include "cli/environment.hpp"
#include "cli/plan/conditions.hpp"
#include "support/file.hpp"
#include "support/scope_exit.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

namespace fs = std::filesystem;

std::string name_of(const cached_file& each) { return each.path.substr(each.path.rfind('/') + 1); }

class placer {
 public:
  placer(const chunk_source& source, std::string folder, std::string folder_at_capture)
      : source_(source), folder_(std::move(folder)), folder_at_capture_(std::move(folder_at_capture)) {}

  // The files of one folder belong together, as a kernel and its description do. If the folder has another
  // version of one of them, none is added.
  void place(const std::vector<cached_file>& files) const {
    std::map<fs::path, std::vector<const cached_file*>> by_folder;
    for (const cached_file& each : files) by_folder[fs::path(each.path).parent_path()].push_back(&each);
    for (const auto& [inner, group] : by_folder) {
      std::vector<const cached_file*> present;
      std::vector<const cached_file*> missing;
      for (const cached_file* each : group) (is_there(*each) ? present : missing).push_back(each);
      const auto is_same = [&](const cached_file* each) { return has_same_bytes(*each); };
      if (missing.empty() || !std::ranges::all_of(present, is_same)) continue;
      const descriptor opened = make_folder(inner);
      for (const cached_file* each : missing) write(opened.get(), *each);
    }
  }

 private:
  [[nodiscard]] std::string path_of(const cached_file& each) const { return folder_ + '/' + each.path; }

  [[nodiscard]] bool is_there(const cached_file& each) const {
    struct stat status{};
    return lstat(path_of(each).c_str(), &status) == 0;
  }

  // Triton's __grp__ files list a kernel's other files by absolute path, so they follow a cache that moves.
  void read(const cached_file& each, const std::function<void(std::string_view)>& take) const {
    if (!name_of(each).starts_with("__grp__")) return for_each_piece(source_, each, take);
    std::string text = get_blob(source_, each.bytes);
    const std::string before = '"' + folder_at_capture_ + '/';
    const std::string after = '"' + folder_ + '/';
    if (folder_.find_first_of("\"\\") == std::string::npos) {
      for (std::size_t at = 0; (at = text.find(before, at)) != std::string::npos; at += after.size())
        text.replace(at, before.size(), after);
    }
    take(text);
  }

  [[nodiscard]] bool has_same_bytes(const cached_file& each) const {
    const file there = file::open_regular(path_of(each));
    std::uint64_t offset = 0;
    bool is_same = true;
    read(each, [&](std::string_view piece) {
      is_same =
          is_same && offset + piece.size() <= there.size() && there.read_at(offset, piece.size()) == piece;
      offset += piece.size();
    });
    return is_same && offset == there.size();
  }

  // The cache's own folder may be a link. No link below it is followed, since one could lead anywhere.
  [[nodiscard]] descriptor make_folder(const fs::path& inner) const {
    std::error_code problem;
    fs::create_directories(folder_, problem);
    if (problem) fail("cannot make {}: {}", folder_, problem.message());
    descriptor opened(open(folder_.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
    if (!opened) fail_with_errno("cannot open " + folder_);
    fs::path reached = folder_;
    for (const fs::path& step : inner) {
      reached /= step;
      if (mkdirat(opened.get(), step.c_str(), 0777) != 0 && errno != EEXIST)
        fail_with_errno("cannot make " + reached.string());
      opened = descriptor(openat(opened.get(), step.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
      if (!opened) fail("{} is a link or a file, not a folder", reached.string());
    }
    return opened;
  }

  // The file appears whole or not at all, since replicas may share the cache and start together.
  void write(int folder, const cached_file& each) const {
    const std::string name = name_of(each);
    const std::string temporary = fmt::format(".medusa-{:016x}.tmp", random_number());
    const file out(path_of(each),
                   descriptor(openat(folder, temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                                     each.mode & 0777)));
    if (out.number() < 0) fail_with_errno("cannot write " + out.path());
    scope_exit remove([&] { unlinkat(folder, temporary.c_str(), 0); });
    read(each, [&](std::string_view piece) { out.write(piece); });
    // Build tools compare the times of their outputs.
    const timespec modified{static_cast<time_t>(each.modified / 1'000'000'000),
                            static_cast<long>(each.modified % 1'000'000'000)};
    futimens(out.number(), std::array{timespec{0, UTIME_OMIT}, modified}.data());
    if (renameat2(folder, temporary.c_str(), folder, name.c_str(), RENAME_NOREPLACE) == 0)
      return remove.dismiss();
    // NFS lacks that flag. Making a link replaces nothing either.
    if (errno != EEXIST && linkat(folder, temporary.c_str(), folder, name.c_str(), 0) != 0 && errno != EEXIST)
      fail_with_errno("cannot write " + out.path());
  }

  const chunk_source& source_;
  std::string folder_;
  std::string folder_at_capture_;
};

void place_cache(const chunk_source& source, const cache_record& cache,
                 const std::vector<known_cache>& known) {
  const auto here = std::ranges::find(known, cache.name, &known_cache::name);
  if (here == known.end()) fail("this release does not know it");
  if (here->folder.empty()) fail("neither HOME nor {} is set", here->variable);
  if (!here->can_move && here->folder != cache.folder)
    fail("it serves only in {}, and is now in {}", cache.folder, here->folder);
  if (!cache.gpus.empty() && cache.gpus != installed_gpus())
    fail("it was made with {}, and this machine has {}", cache.gpus, installed_gpus());
  placer(source, here->folder, cache.folder).place(cache.files);
}

// A program reads its start cache while it starts, and one that has run for this long is past that.
constexpr std::chrono::days time_to_keep_start_caches(7);

// Each start sets the time of modification of its own folder, whose name is a digest.
void remove_unused_start_caches(const std::string& parent) {
  const auto long_ago = fs::file_time_type::clock::now() - time_to_keep_start_caches;
  std::error_code problem;
  for (const fs::directory_entry& each : fs::directory_iterator(parent, problem)) {
    const std::string name = each.path().filename();
    if (name.size() != digest().hex().size() ||
        name.find_first_not_of("0123456789abcdef") != std::string::npos)
      continue;
    if (const auto used = each.last_write_time(problem); !problem && used < long_ago)
      fs::remove_all(each.path(), problem);
  }
}

}  // namespace

void place_caches(const chunk_source& source, const std::vector<cache_record>& caches,
                  const variable_map& changes) {
  if (caches.empty()) return;
  const std::vector<known_cache> known = known_caches(changes);
  for (const cache_record& cache : caches) {
    try {
      place_cache(source, cache, known);
    } catch (const error& problem) {
      log_line(fmt::format("the cache {} is left for the program to fill: {}", in_quotes(cache.name),
                           problem.what()));
    }
  }
}

std::string place_start_cache(const chunk_source& source, const std::vector<cached_file>& files) {
  const std::string own = fmt::format("{}/medusa-start-{}", temporary_root(), geteuid());
  if (!make_own_folder(own))
    fail("{} cannot be made, or others can write to it (TMPDIR chooses another place)", own);
  digest all;
  for (const cached_file& each : files) {
    all = chain(all, each.path);
    for (const chunk_id& piece : each.bytes.pieces) all = chain(all, piece.hex());
  }
  const std::string folder = own + '/' + all.hex();
  const bool is_new = utimensat(AT_FDCWD, folder.c_str(), nullptr, 0) != 0;
  if (is_new) remove_unused_start_caches(own);
  placer(source, folder, folder).place(files);
  return folder;
}

}  // namespace medusa::cli
