#include "cli/plan/cache_packing.hpp"

#include <fnmatch.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "cli/plan/conditions.hpp"
#include "support/file.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t most_cache_bytes = 1ULL << 30;

// Patterns for "/" and a file's path in its cache: what is transient, weights, and what describes the node.
constexpr std::array left_out{"*.lock",        "*/lock", "*.tmp",
                              "*.pyc",         "*.log",  "*/tmp.*",
                              "*.safetensors", "*.gguf", "*/gpu_p2p_access_cache_*"};

bool matches(const std::string& pattern, const std::string& path) {
  return fnmatch(pattern.c_str(), path.c_str(), 0) == 0;
}

// Hugging Face keeps models and access tokens there, and the folder may lie inside a cache.
bool is_hub_folder(const fs::path& folder) {
  std::error_code ignored;
  return folder.filename() == "huggingface" || fs::equivalent(folder, settings::text("HF_HOME"), ignored) ||
         fs::equivalent(folder, settings::text("HF_HUB_CACHE"), ignored);
}

using folder_test = std::function<bool(const fs::path&)>;

// The regular files under `folder`, oldest first, with their sizes and without their bytes.
std::vector<cached_file> list_files(const std::string& folder, const folder_test& is_skipped) {
  std::vector<cached_file> files;
  std::error_code problem;
  for (fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied, problem),
       end;
       !problem && entry != end; entry.increment(problem)) {
    struct stat status{};
    if (lstat(entry->path().c_str(), &status) != 0) continue;
    if (S_ISDIR(status.st_mode) && is_skipped(entry->path())) entry.disable_recursion_pending();
    if (!S_ISREG(status.st_mode)) continue;
    const std::uint64_t seconds = std::max<std::int64_t>(status.st_mtim.tv_sec, 0);
    files.push_back({entry->path().lexically_relative(folder), status.st_mode & 0777,
                     seconds * 1'000'000'000 + status.st_mtim.tv_nsec,
                     blob{.size = static_cast<std::uint64_t>(status.st_size)}});
  }
  std::ranges::sort(files, {}, [](const cached_file& each) { return std::tie(each.modified, each.path); });
  return files;
}

class packer {
 public:
  packer(chunk_sink& sink, std::vector<std::string> secrets, std::uint64_t most_bytes, const warner& warn)
      : sink_(sink), secrets_(std::move(secrets)), room_(most_bytes), warn_(warn) {}

  // A file that an earlier call has seen, because one cache lies inside another, is not taken again.
  std::vector<cached_file> pack(const std::string& folder, const folder_test& is_skipped,
                                const std::function<bool(const cached_file&)>& is_wanted) {
    std::vector<cached_file> packed;
    for (cached_file& each : list_files(folder, is_skipped)) {
      const std::string path = folder + '/' + each.path;
      if (!seen_.insert(path).second || !is_wanted(each)) continue;
      if (const std::optional<std::string> bytes = read(path, each.bytes.size)) {
        each.bytes = put_blob(sink_, *bytes);
        packed.push_back(std::move(each));
      }
    }
    return packed;
  }

 private:
  std::optional<std::string> read(const std::string& path, std::uint64_t size) {
    try {
      if (size > std::min(room_, limits::blob_bytes)) fail("it is too large, by itself or with the others");
      std::string bytes = file::open_regular(path).read_at(0, size);
      for (const std::string& secret : secrets_) {
        if (bytes.find(secret) != std::string::npos) fail("it holds a secret");
      }
      room_ -= size;
      return bytes;
    } catch (const error& problem) {
      constexpr std::size_t most_listed = 5;
      if (++refused_ <= most_listed)
        warn_(fmt::format("{} is not carried in the archive: {}", path, problem.what()));
      return std::nullopt;
    }
  }

  chunk_sink& sink_;
  std::vector<std::string> secrets_;
  std::uint64_t room_;
  const warner& warn_;
  std::set<std::string> seen_;
  std::size_t refused_ = 0;
};

bool was_opened(const std::string& folder, const std::set<std::string>& opened) {
  const auto inner = opened.lower_bound(folder + '/');
  return opened.contains(folder) || (inner != opened.end() && inner->starts_with(folder + '/'));
}

}  // namespace

std::vector<cache_record> pack_caches(chunk_sink& sink, const cache_use& use, const warner& warn) {
  packer files(sink, use.secrets, most_cache_bytes, warn);
  std::vector<cache_record> caches;
  for (const known_cache& cache : known_caches()) {
    std::error_code problem;
    const std::string folder = fs::canonical(cache.folder, problem);
    if (problem || !was_opened(folder, use.opened_folders)) continue;
    const bool is_plugins = use.plugin_variables.contains(cache.variable);
    const auto is_wanted = [&](const cached_file& each) {
      if (is_plugins && !matches(cache.early_files, each.path)) return false;
      if (std::ranges::any_of(left_out, [&](const char* one) { return matches(one, '/' + each.path); }))
        return false;
      return each.modified >= use.began ||
             use.opened_folders.contains((fs::path(folder) / each.path).parent_path());
    };
    cache_record record{cache.name, cache.folder, is_plugins ? "" : installed_gpus(),
                        files.pack(folder, is_hub_folder, is_wanted)};
    if (!record.files.empty()) caches.push_back(std::move(record));
  }
  return caches;
}

std::vector<cached_file> pack_start_cache(chunk_sink& sink, const std::string& folder, const warner& warn) {
  return packer(sink, {}, UINT64_MAX, warn)
      .pack(
          folder, [](const fs::path&) { return false; },
          [](const cached_file& each) { return !each.path.ends_with(".tmp"); });
}

}  // namespace medusa::cli
