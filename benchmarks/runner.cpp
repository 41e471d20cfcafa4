#include "benchmarks/runner.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <sstream>

#include "benchmarks/clock.hpp"
#include "serialization/archive.hpp"
#include "support/error.hpp"
#include "support/file.hpp"
#include "support/scope_exit.hpp"

namespace medusa::bench {
namespace {

namespace fs = std::filesystem;

// This program is in libexec/tests.
std::string built(const char* relative) {
  return fs::read_symlink("/proc/self/exe").parent_path().parent_path().parent_path() / relative;
}

command operator+(command first, const command& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

command start_command(const char* task, const workload& work, double amount) {
  return {built("libexec/tests/bench_start"),
          task,
          std::to_string(work.graphs),
          std::to_string(work.nodes),
          std::to_string(work.topologies),
          work.stage_each ? "1" : "0",
          std::to_string(amount)};
}

command capture_command(const std::string& archive) {
  return {built("bin/medusa"), "capture", "--no-check", "-o", archive, "--"};
}

std::vector<char*> pointers_to(command& words) {
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Returns whether the program succeeded. The wait blocks, since polling would take the processor from what is
// being timed.
bool spawn_and_wait(command words, char* const* variables, const posix_spawn_file_actions_t* files,
                    rusage& usage) {
  pid_t id = 0;
  if (const int cause =
          posix_spawn(&id, words[0].c_str(), files, nullptr, pointers_to(words).data(), variables))
    fail("cannot start {}: {}", words[0], std::strerror(cause));
  int status = 0;
  if (wait4(id, &status, 0, &usage) != id) fail_with_errno("cannot wait for " + words[0]);
  return status == 0;
}

}  // namespace

runner::runner() : folder_(fs::temp_directory_path() / "medusa-bench-XXXXXX") {
  if (mkdtemp(folder_.data()) == nullptr) fail_with_errno("cannot create " + folder_);
}

runner::~runner() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

runner::outcome runner::run(const command& words) const {
  const std::string out = folder_ + "/out";
  const std::string err = folder_ + "/err";
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  const scope_exit destroy([&] { posix_spawn_file_actions_destroy(&files); });
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, out.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, err.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  rusage usage{};
  if (!spawn_and_wait(words, environ, &files, usage)) fail("{} failed:\n{}", words[0], read_whole_file(err));
  const auto seconds = [](const timeval& time) {
    return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_usec) / 1e6;
  };
  return {read_whole_file(out), 1024 * static_cast<double>(usage.ru_maxrss),
          seconds(usage.ru_utime) + seconds(usage.ru_stime)};
}

readings runner::read(const command& words) const {
  const outcome result = run(words);
  const double over = now();
  readings all{{"peak_bytes", result.peak_bytes}};
  std::istringstream lines(result.out);
  for (std::string name; lines >> name;) lines >> all[name];
  all["ending"] = over - all.at("ended");
  return all;
}

std::string runner::label() const { return run(start_command("device", {1, 1, 1}, 0)).out; }

readings runner::without_medusa(const char* task, const workload& work, double amount) const {
  return read(start_command(task, work, amount));
}

readings runner::restored(const char* task, const workload& work, double amount) {
  return read(command{built("bin/medusa"), "run", archive_of(work), "--strict", "--"} +
              start_command(task, work, amount));
}

readings runner::capture(const workload& work) {
  const std::string archive =
      fmt::format("{}/{}-{}-{}.medusa", folder_, work.graphs, work.nodes, work.topologies);
  readings result = read(capture_command(archive) + start_command("capture", work, 0));
  archives_[work] = archive;
  return result;
}

readings runner::compared(double mebibytes) const {
  return read(command{built("bin/medusa"), "capture", "-o", folder_ + "/compared.medusa", "--"} +
              start_command("compare", {1, 1, 1}, mebibytes));
}

std::pair<readings, readings> runner::growth(const std::string& quantity, int amount) const {
  const std::string archive = folder_ + "/growth.medusa";
  const auto cost_of = [&](const command& medusa) {
    const outcome result =
        run(command{built("bin/medusa")} + medusa +
            command{"--", built("libexec/tests/bench_growth_start"), quantity, std::to_string(amount)});
    return readings{{"peak_bytes", result.peak_bytes}, {"processor_seconds", result.processor_seconds}};
  };
  const readings capture = cost_of({"capture", "-o", archive});
  return {capture, cost_of({"run", archive, "--strict"})};
}

std::string runner::capture_sample_engine(const command& options) const {
  std::string archive = folder_ + "/engine.medusa";
  static_cast<void>(run(capture_command(archive) + command{built("bin/medusa-sample-llm")} + options));
  return archive;
}

std::pair<readings, readings> runner::unstaged(const workload& work, bool has_garbage) const {
  const command start{built("libexec/tests/bench_unstaged_start"), has_garbage ? "garbage" : "clean",
                      std::to_string(work.graphs), std::to_string(work.nodes),
                      std::to_string(work.topologies)};
  const std::string archive = fmt::format("{}/unstaged-{}-{}.medusa", folder_, work.graphs, start[1]);
  const std::string report = folder_ + "/report.json";
  if (!fs::exists(archive)) static_cast<void>(run(capture_command(archive) + start));
  const readings normal = read(start);
  readings prepared =
      read(command{built("bin/medusa"), "run", archive, "--strict", "--report", report, "--"} + start);
  if (prepared.at("result") != normal.at("result")) fail("a prepared graph computes something else");
  double& graphs = prepared["prepared"];
  std::istringstream words(read_whole_file(report));
  for (std::string word; words >> word;) graphs += word.starts_with("\"restored\"") ? 1 : 0;
  return {normal, prepared};
}

readings runner::on_ranks(const std::string& mode, int ranks, const workload& work) const {
  const command start{built("libexec/tests/bench_ranks_start"),
                      mode,
                      std::to_string(ranks),
                      std::to_string(work.graphs),
                      std::to_string(work.nodes),
                      std::to_string(work.topologies)};
  if (mode == "calls") return read(start);
  const std::string archive = fmt::format("{}/{}-{}-{}.medusa", folder_, mode, ranks, work.graphs);
  if (!fs::exists(archive)) static_cast<void>(run(capture_command(archive) + start));
  return read(command{built("bin/medusa"), "run", archive, "--strict", "--"} + start);
}

std::string runner::archive_of(const workload& work) {
  if (!archives_.contains(work)) static_cast<void>(capture(work));
  return archives_.at(work);
}

readings runner::graph_data(const std::string& path) const {
  const archive opened(path);
  double nodes = 0;
  for (const stage_entry& stage : opened.index().ranks.at(0).stages)
    nodes += static_cast<double>(stage.nodes);
  const std::string json = run({built("bin/medusa"), "inspect", path, "--json"}).out;
  const std::size_t field = json.find("\"graphs\":", json.find("\"bytes\": {"));
  if (field == std::string::npos) fail("medusa inspect does not give the bytes of graphs");
  return {{"bytes", std::stod(json.substr(json.find(':', field) + 1))}, {"nodes", nodes}};
}

double runner::time_true(const char* preload, const std::string& archive) const {
  command variables{"LD_PRELOAD=" + built(preload), "MEDUSA_ARCHIVE=" + archive};
  // The loader carries on without a preload that it cannot find.
  if (!fs::exists(built(preload))) fail("{} is missing", built(preload));
  const std::vector<char*> pointers = pointers_to(variables);
  rusage usage{};
  return seconds_of([&] {
    if (!spawn_and_wait({"/bin/true"}, pointers.data(), nullptr, usage))
      fail("/bin/true failed under {}", preload);
  });
}

}  // namespace medusa::bench
