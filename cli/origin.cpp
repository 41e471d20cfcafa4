#include "cli/origin.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "runtime/driver/objects.hpp"

namespace medusa::cli {
namespace {

namespace fs = std::filesystem;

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

// Whether the start took packages from the environment whose bin/ holds this Python.
bool took_packages_from(const fs::path& python, const word_list& sources) {
  const std::string prefix = python.parent_path().parent_path() / "";
  return access(python.c_str(), X_OK) == 0 && std::ranges::any_of(sources, [&](const std::string& source) {
           return package_folder(source).starts_with(prefix);
         });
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

  // Call this first, since it decides where the paths from the program start.
  void add_python(const word_list& sources) {
    const fs::path beside = fs::path(program_).replace_filename(python_name);
    const fs::path on_path = find_program(python_name);
    origin_.finds_python_on_path = on_path != beside && took_packages_from(on_path, sources);
    if (origin_.finds_python_on_path) program_ = on_path;
    const std::string python = origin_.finds_python_on_path ? on_path : beside;
    if (took_packages_from(python, sources) && is_new_input(python))
      origin_.needed.push_back(record(python, software_id(python, id_kind::whole)));
  }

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
    constexpr std::uintmax_t largest = 1 << 20;
    std::error_code problem;
    const std::string path = fs::is_directory(argument, problem) ? argument + "/config.json" : argument;
    if (fs::file_size(path, problem) <= largest && is_new_input(path))
      origin_.used.push_back({software_id(path, id_kind::whole), path});
    // The plugins restore nothing for other weights, even of the same shapes.
    if (std::string id = software_id(argument, id_kind::weights);
        !id.empty() && fs::exists(path, problem) && is_new_input(argument))
      origin_.used.push_back({std::move(id), argument});
  }

  void add_python_file(const std::string& path) {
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
  word_list sources;
  for (const std::string& opened : whole_start.python_files()) sources.push_back(source_of(opened));
  taker.add_python(sources);
  for (const process_story* rank : ranks) taker.add_stages(*rank);
  // Options that shape no result may name files too, such as a socket.
  const command_outline outline = outline_of(storable_words(command), {}, false);
  for (std::size_t i = 1; i < outline.operands.size(); ++i) taker.add_named_file(outline.operands[i]);
  for (const std::string& option : outline.options)
    taker.add_named_file(option.substr(option.find_first_of(" =") + 1));
  for (const std::string& path : sources) taker.add_python_file(path);
  return taker.result();
}

}  // namespace medusa::cli
