#include "cli/origin.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <sstream>

#include "runtime/driver/objects.hpp"
#include "support/settings.hpp"

namespace medusa::cli {
namespace {

namespace fs = std::filesystem;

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

// In place of folder/name.py, Python reads folder/__pycache__/name.TAG.pyc, or PREFIX/folder/name.TAG.pyc if
// it has a prefix for its bytecode. Returns an empty string if there is no source.
std::string source_of(const std::string& opened) {
  if (!opened.ends_with(".pyc")) return opened;
  fs::path folder = fs::path(opened).parent_path();
  if (folder.filename() == "__pycache__") folder = folder.parent_path();
  const std::string name = fs::path(opened).filename();
  const std::string path = folder / (name.substr(0, name.find('.')) + ".py");
  for (std::size_t from = 0; from != std::string::npos; from = path.find('/', from + 1)) {
    if (access(&path[from], F_OK) == 0) return path.substr(from);
  }
  return "";
}

// Returns the folder of installed packages that the file is in, or an empty string.
std::string package_folder(const std::string& path) {
  const std::size_t at = std::min(path.find("/site-packages/"), path.find("/dist-packages/"));
  return at == std::string::npos ? "" : path.substr(0, path.find('/', at + 1));
}

// `medusa run` may compare these files before it starts the program, and cannot wait to read gigabytes.
std::string cheap_id(const file_record& code) {
  constexpr std::uintmax_t largest_to_read = 64 << 20;
  std::error_code problem;
  const bool is_costly = is_known_by_contents(code) && fs::file_size(code.path, problem) > largest_to_read;
  return is_costly ? software_id(code.path, id_kind::size) : code.id;
}

class origin_taker {
 public:
  origin_taker(const word_list& command, const planner& whole_start)
      : program_(find_program(command.front())),
        began_(whole_start.began()),
        caches_(known_caches()),
        origin_{.command = pack_words(storable_words(command)),
                .variables = pack_words(engine_variables()),
                .program = software_id(program_, id_kind::whole)} {}

  void add_stages(const process_story& rank) {
    bool is_first = true;
    for (const stage_entry& entry : rank.stages) {
      if (!is_saved(entry)) continue;
      const stage_record stage = get_stage(rank.journal, entry.record);
      if (std::exchange(is_first, false) && !entry.name.empty())
        origin_.needs_same_arguments |= get_config(rank.journal, stage.config).from_arguments;
      for (const file_record& each : stage.files) {
        if (each.id == origin_.program || !is_new_input(each.path)) continue;
        (&each == &stage.files.front() ? origin_.needed : origin_.used)
            .push_back(record(each.path, cheap_id(each)));
      }
    }
  }

  // An argument may name a script, a file of settings, or the folder of a model.
  void add_named_file(const std::string& argument) {
    constexpr std::uintmax_t largest = 1 << 20;  // other weights of the same shapes do not make it stale
    std::error_code problem;
    const std::string path = fs::is_directory(argument, problem) ? argument + "/config.json" : argument;
    if (fs::file_size(path, problem) <= largest && is_new_input(path))
      origin_.used.push_back({software_id(path, id_kind::whole), path});
  }

  void add_python_file(const std::string& opened) {
    const std::string path = source_of(opened);
    const std::string folder = package_folder(path);
    if (!folder.empty() && paths_.insert(folder).second)
      origin_.needed.push_back(record(folder, software_id(folder, id_kind::packages)));
    const bool is_installed = !folder.empty() || path.find("/lib/python") != std::string::npos;
    if (is_new_input(path))
      origin_.used.push_back(record(path, software_id(path, is_installed ? id_kind::size : id_kind::whole)));
  }

  [[nodiscard]] origin_record result() { return std::move(origin_); }

 private:
  // A cache's files, and those that the capture's own starts wrote, are no part of the software.
  bool is_new_input(const std::string& path) {
    struct stat status{};
    const auto holds_it = [&](const known_cache& cache) {
      return !cache.folder.empty() && path.starts_with(cache.folder + '/') && package_folder(path).empty();
    };
    return paths_.insert(path).second && stat(path.c_str(), &status) == 0 &&
           status.st_ctim.tv_sec * 1'000'000'000UL + status.st_ctim.tv_nsec <= began_ &&
           std::ranges::none_of(caches_, holds_it);
  }

  [[nodiscard]] file_record record(const std::string& path, const std::string& id) const {
    return {id, path, fs::path(path).lexically_relative(fs::path(program_).parent_path())};
  }

  std::string program_;
  std::uint64_t began_;
  std::vector<known_cache> caches_;
  std::set<std::string> paths_;
  origin_record origin_;
};

}  // namespace

start_request request_for(const word_list& command) { return {command, find_program(command.front())}; }

origin_record take_origin(const word_list& command, const planner& whole_start,
                          const std::vector<const process_story*>& ranks) {
  origin_taker taker(command, whole_start);
  for (const process_story* rank : ranks) taker.add_stages(*rank);
  // Options that shape no result may name files too, such as a socket.
  const command_outline outline = outline_of(storable_words(command), {}, false);
  for (std::size_t i = 1; i < outline.operands.size(); ++i) taker.add_named_file(outline.operands[i]);
  for (const std::string& option : outline.options)
    taker.add_named_file(option.substr(option.find_first_of(" =") + 1));
  for (const std::string& path : whole_start.python_files()) taker.add_python_file(path);
  return taker.result();
}

}  // namespace medusa::cli
