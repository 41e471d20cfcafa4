#include "cli/plan/planner.hpp"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <filesystem>
#include <thread>
#include <unordered_map>

#include "cli/environment.hpp"
#include "cli/plan/cache_placing.hpp"
#include "cli/plan/conditions.hpp"
#include "cli/plan/parts.hpp"
#include "serialization/secrets.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

namespace fs = std::filesystem;

class chunks_in_memory final : public chunk_sink, public chunk_source {
 public:
  chunk_id put(std::string_view bytes) override {
    return chunks_.try_emplace(digest_of(bytes), bytes).first->first;
  }
  [[nodiscard]] std::string get(const chunk_id& id) const override { return chunks_.at(id); }

 private:
  std::unordered_map<chunk_id, std::string, digest_hash> chunks_;
};

std::uint64_t time_by(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// Returns a time after every earlier write to a file, and before every later write. Linux stamps a file by
// the exact clock or by the coarse clock, so this function waits for the coarse clock to tick.
std::uint64_t file_time_now() {
  const std::uint64_t now = time_by(CLOCK_REALTIME);
  const std::uint64_t tick = time_by(CLOCK_REALTIME_COARSE);
  // It does not wait for a clock that has been set back meanwhile.
  while (time_by(CLOCK_REALTIME_COARSE) <= now && time_by(CLOCK_REALTIME_COARSE) >= tick)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return now;
}

// An argument names a file by its path, by a folder above it, or as a model in Hugging Face's cache.
void mark_named_files(std::vector<read_file_record>& reads, const std::string& argument) {
  std::error_code problem;
  const std::string path = fs::canonical(argument, problem).string() + '/';
  std::string model = "/models--" + argument + '/';
  if (const std::size_t slash = model.find('/', 1); slash + 1 != model.size()) model.replace(slash, 1, "--");
  for (read_file_record& read : reads) {
    if ((!problem && (read.path + '/').starts_with(path)) || read.path.find(model) != std::string::npos)
      read.argument = digest_of(argument);
  }
}

std::string files_text(const std::vector<cached_file>& files) {
  return fmt::format("{} ({})", count_text(files.size(), "file"), size_text(size_of(files)));
}

}  // namespace

planner::planner(std::vector<std::string> command, const std::string& folder, warner warn)
    : command_(std::move(command)),
      folder_(fs::canonical(folder)),
      start_cache_(folder + "/start-cache"),
      warn_(std::move(warn)),
      use_{.began = file_time_now(), .secrets = secrets_of(command_)} {
  fs::create_directory(start_cache_);
  unsetenv(start_cache_variable);
  if (is_plan_on()) give_start_cache(start_cache_);
}

void planner::add_start(files_used files, const start_times& times, const stories& processes,
                        bool is_restored) {
  use_.opened_folders.merge(files.folders);
  python_files_.merge(files.python_files);
  for (const process_story& story : processes) {
    for (const cache_noted& cache : story.caches) use_.plugin_variables.insert(cache.variable);
  }
  if (!first_) first_ = times;
  (is_restored ? restored_ : last_recorded_) = times;
  if (is_restored || !restored_) files_ = std::move(files);
}

std::vector<cache_record> planner::pack(chunk_sink& sink) const {
  return is_part_on("caches") ? pack_caches(sink, use_, warn_) : std::vector<cache_record>();
}

std::set<std::string> planner::cache_variables() const {
  chunks_in_memory chunks;
  const std::vector<cache_record> carried = pack(chunks);
  std::set<std::string> variables;
  for (const known_cache& cache : known_caches()) {
    if (cache.can_move && std::ranges::count(carried, cache.name, &cache_record::name) != 0)
      variables.insert(cache.variable);
  }
  return variables;
}

void planner::fill_caches(const variable_map& changes) const {
  chunks_in_memory chunks;
  place_caches(chunks, pack(chunks), changes);
}

std::vector<read_file_record> planner::files_to_read() const {
  std::vector<read_file_record> reads = files_.reads;
  std::erase_if(reads, [&](const read_file_record& read) { return read.path.starts_with(folder_ + '/'); });
  // The longest argument that names a file is marked last, since it says most about that file.
  std::vector<std::string> arguments = argument_values(command_);
  std::ranges::sort(arguments, {}, &std::string::size);
  for (const std::string& argument : arguments) mark_named_files(reads, argument);
  return reads;
}

void planner::store(chunk_sink& sink) const {
  plan_record plan{
      .command = digest_of_command(command_),
      .gpus = installed_gpus(),
      .caches = pack(sink),
      .start_cache = pack_start_cache(sink, start_cache_, warn_),
      .program_memory = files_.program_memory,
      .phases = phases_of(*first_, last_recorded_.value_or(*first_), restored_ ? &*restored_ : nullptr)};
  if (is_part_on("read-ahead")) plan.reads = files_to_read();
  put_plan(sink, plan);
}

std::vector<std::string> plan_lines(const plan_record& plan, const machine_record& machine) {
  std::vector<std::string> lines;
  lines.reserve(plan.caches.size());
  for (const cache_record& cache : plan.caches)
    lines.push_back(fmt::format("the start plan puts {} into the cache {}", files_text(cache.files),
                                in_quotes(cache.name)));
  if (!plan.start_cache.empty())
    lines.push_back(fmt::format("the start plan puts {} into the start cache", files_text(plan.start_cache)));
  std::uint64_t bytes = 0;
  for (const read_file_record& read : plan.reads) bytes += bytes_to_read(read);
  if (!plan.reads.empty()) {
    lines.push_back(fmt::format("the start plan reads {} of {} ahead; what that saves depends on the storage",
                                size_text(bytes), count_text(plan.reads.size(), "file")));
  }
  std::ranges::move(phase_lines(plan.phases, machine), std::back_inserter(lines));
  return lines;
}

}  // namespace medusa::cli
