#include "restore/archive/software.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <set>
#include <sstream>

#include "runtime/driver/objects.hpp"
#include "serialization/container.hpp"
#include "support/file.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view by_size = "size ";
constexpr std::string_view by_packages = "packages ";
constexpr std::string_view by_weights = "weights ";

id_kind kind_of(const file_record& recorded) {
  if (recorded.id.starts_with(by_packages)) return id_kind::packages;
  if (recorded.id.starts_with(by_weights)) return id_kind::weights;
  return recorded.id.starts_with(by_size) ? id_kind::size : id_kind::whole;
}

// An installer leaves a folder NAME-VERSION.dist-info for each package.
std::string list_packages(const std::string& folder) {
  constexpr std::string_view ending = ".dist-info";
  std::string id(by_packages);
  for (const std::string& path : files_in(folder, ending))
    id += file_name(path.substr(0, path.size() - ending.size())) + ' ';
  return id;
}

bool holds_weights(const std::string& path) {
  const auto endings = {".safetensors", ".gguf", ".bin", ".pt", ".pth"};
  return std::ranges::any_of(endings, [&](const char* ending) { return path.ends_with(ending); });
}

// Each read may be a request to a bucket, so the samples are few, and spread over all the files together.
std::string sample_weights(std::vector<std::string> paths) {
  constexpr std::uint64_t samples = 32;
  constexpr std::uint64_t sample_bytes = 4096;
  std::vector<std::uint64_t> sizes;
  std::uint64_t total = 0;
  std::erase_if(paths, std::not_fn(holds_weights));
  for (const std::string& path : paths) {
    struct stat status{};
    total += sizes.emplace_back(stat(path.c_str(), &status) == 0 ? status.st_size : 0);
  }
  if (total == 0) return "";
  const std::uint64_t step = std::max(total / samples, sample_bytes);
  digest all = digest_of(fmt::format("{}", fmt::join(sizes, " ")));
  std::uint64_t offset = 0;
  for (std::size_t i = 0; i < paths.size(); offset -= sizes[i++]) {
    for (; offset < sizes[i]; offset += step)
      all =
          chain(all, file::open_regular(paths[i]).read_at(offset, std::min(sample_bytes, sizes[i] - offset)));
  }
  return std::string(by_weights) + all.hex();
}

void add_package_changes(std::vector<std::string>& changes, const file_record& recorded,
                         const std::string& id) {
  std::map<std::string, std::string> now = packages_of({id});
  for (const auto& [name, version] : packages_of(recorded)) {
    const auto found = now.extract(name);
    if (!found || found.mapped() != version) {
      changes.push_back(fmt::format("the package {} was {}, and is now {}", name, version,
                                    found ? found.mapped() : "not installed"));
    }
  }
  for (const auto& [name, version] : now)
    changes.push_back(fmt::format("the package {} {} has been installed since", name, version));
}

}  // namespace

std::string find_program(const std::string& name) {
  std::istringstream folders(name.find('/') != std::string::npos ? "." : settings::text("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::error_code problem;
    const fs::path path = fs::path(folder.empty() ? "." : folder) / name;
    // The file's own link is not followed, since a virtual environment's Python is a link out of it.
    if (fs::is_regular_file(path, problem) && access(path.c_str(), X_OK) == 0)
      return fs::canonical(path.parent_path(), problem) / path.filename();
  }
  return "";
}

std::string software_id(const std::string& path, id_kind kind) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return "";
  if (kind == id_kind::size) return fmt::format("{}{}", by_size, status.st_size);
  try {
    if (kind == id_kind::weights)
      return sample_weights(S_ISDIR(status.st_mode) ? files_in(path, "") : std::vector{path});
    return kind == id_kind::packages ? list_packages(path) : file_id(path);
  } catch (const error&) {
    return "";
  }
}

std::map<std::string, std::string> packages_of(const file_record& folder) {
  std::map<std::string, std::string> versions;
  if (kind_of(folder) != id_kind::packages) return versions;
  for (std::size_t from = by_packages.size(), end = 0; (end = folder.id.find(' ', from)) != std::string::npos;
       from = end + 1) {
    const std::string package = folder.id.substr(from, end - from);
    const std::size_t dash = package.find('-');
    versions[package.substr(0, dash)] = package.substr(dash + 1);
  }
  return versions;
}

std::vector<file_record> files_of_stages(const archive& opened) {
  std::vector<file_record> files;
  std::set<std::string> paths;
  for (const rank_record& rank : opened.index().ranks) {
    for (const stage_entry& entry : rank.stages) {
      if (!is_saved(entry)) continue;
      for (file_record& each : get_stage(opened, entry.record).files) {
        if (paths.insert(each.path).second) files.push_back(std::move(each));
      }
    }
  }
  return files;
}

const std::string& installed_software::id_at(const std::string& path, id_kind kind) {
  const auto [place, is_new] = ids_.try_emplace({path, kind});
  if (is_new) place->second = software_id(path, kind);
  return place->second;
}

// The program may have moved together with its files, as a virtual environment does, so that place is first.
const std::string& installed_software::id_now(const file_record& recorded, const std::string& program) {
  if (!program.empty() && !recorded.path_from_program.empty()) {
    const std::string folder = program.substr(0, program.rfind('/') + 1);
    const std::string& id = id_at(folder + recorded.path_from_program, kind_of(recorded));
    if (!id.empty()) return id;
  }
  return id_at(recorded.path, kind_of(recorded));
}

std::vector<std::string> installed_software::changes_since(const origin_record& origin) {
  std::vector<std::string> changes;
  const std::string program = origin.finds_python_on_path ? find_program(python_name) : program_;
  const auto compare = [&](const file_record& recorded, bool is_needed) {
    const std::string& id = id_now(recorded, program);
    if (id == recorded.id || (id.empty() && !is_needed)) return;
    if (!id.empty() && kind_of(recorded) == id_kind::packages)
      return add_package_changes(changes, recorded, id);
    if (kind_of(recorded) == id_kind::weights)
      return changes.push_back(fmt::format("the weights in {} have changed", recorded.path));
    changes.push_back(fmt::format("{} {}", recorded.path, id.empty() ? "is gone" : "has changed"));
  };
  for (const file_record& each : origin.needed) compare(each, true);
  if (!program_.empty() && !origin.program.empty() && id_at(program_, id_kind::whole) != origin.program)
    changes.push_back(fmt::format("the program {} has changed", program_));
  for (const file_record& each : origin.used) compare(each, false);
  return changes;
}

}  // namespace medusa
