#include <algorithm>
#include <filesystem>

#include "cli/assembly.hpp"
#include "cli/check.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "cli/supervisor.hpp"
#include "cli/unstaged.hpp"
#include "serialization/archive.hpp"
#include "serialization/full_check.hpp"
#include "serialization/pending_file.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

namespace fs = std::filesystem;

// ---- Where the archive goes

// A link stays a link: the file that it leads to is replaced.
std::string file_to_replace(const std::string& path) {
  std::error_code problem;
  const fs::file_status status = fs::status(path, problem);
  if (fs::exists(status) && !fs::is_regular_file(status)) fail("{} is not a regular file", path);
  if (status.type() == fs::file_type::none) fail("cannot write {}: {}", path, problem.message());
  return fs::exists(status) && fs::is_symlink(path) ? fs::canonical(path).string() : path;
}

class destination {
 public:
  // Throws if it cannot be written, so that no start is wasted.
  explicit destination(const std::string& given) : given_(given) {
    std::error_code problem;
    if (given.ends_with('/') && !fs::create_directories(given, problem) && problem) {
      fail("cannot make the folder {}: {}", given, problem.message());
    }
    is_folder_ = fs::is_directory(given, problem);
    const pending_file trial(is_folder_ ? (fs::path(given) / "").string() : file_to_replace(given));
  }

  [[nodiscard]] std::string path_for(const machine_record& machine) const {
    return is_folder_ ? (fs::path(given_) / archive_name_for(machine)).string() : given_;
  }

 private:
  std::string given_;
  bool is_folder_ = false;
};

void publish(const file& candidate, const std::string& path) {
  constexpr std::uint64_t step = 4 << 20;
  pending_file pending(file_to_replace(path));
  const std::uint64_t size = candidate.size();
  progress clock;
  for (std::uint64_t done = 0; done < size; done += step) {
    if (clock.is_due()) log_line(fmt::format("writing {}: {} of {}", path, size_text(done), size_text(size)));
    pending.contents().write(candidate.read_at(done, std::min(step, size - done)));
    stop_if_asked();
  }
  pending.publish();
}

// ---- What the archive does

// A stage on all of this host's ranks. They work side by side, so a time is that of the slowest.
struct stage_summary {
  std::string name;
  std::string always_runs;
  std::uint64_t graphs = 0;
  std::uint64_t nodes = 0;
  std::uint64_t running = 0;  // microseconds
  std::uint64_t restoring = 0;
};

std::vector<stage_summary> summarise(const index_record& index) {
  std::vector<stage_summary> stages;
  for (const rank_record& rank : index.ranks) {
    for (std::size_t i = 0; i < rank.stages.size(); ++i) {
      const stage_entry& entry = rank.stages[i];
      stage_summary& stage = i < stages.size() ? stages[i] : stages.emplace_back(stage_summary{entry.name});
      stage.graphs += entry.graphs;
      stage.nodes += entry.nodes;
      stage.running = std::max(stage.running, entry.microseconds);
      if (is_saved(entry) || !stage.always_runs.empty()) continue;
      stage.always_runs =
          (rank.world_size > 1 ? fmt::format("on rank {}, ", rank.rank) : "") + why_it_always_runs(entry);
    }
  }
  return stages;
}

void add_results(std::vector<stage_summary>& stages, const std::vector<const stage_checked*>& results) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i] == nullptr) continue;
    stages[i].restoring = std::max(stages[i].restoring, results[i]->microseconds);
    if (results[i]->outcome == "restored" || !stages[i].always_runs.empty()) continue;
    stages[i].always_runs =
        results[i]->message.empty() ? "it always runs on another rank" : results[i]->message;
  }
}

bool restores(const stage_summary& stage) { return stage.always_runs.empty(); }

void log_stages(const std::vector<stage_summary>& stages, bool restoring) {
  constexpr std::size_t most_listed = 20;
  std::size_t count = 0;
  for (const stage_summary& stage : stages) {
    if (restores(stage) != restoring || ++count > most_listed) continue;
    log_line(restoring ? fmt::format("stage {} restores: {}, {}", in_quotes(stage.name),
                                     count_text(stage.graphs, "graph"), count_text(stage.nodes, "node"))
                       : fmt::format("stage {} always runs: {}", in_quotes(stage.name), stage.always_runs));
  }
  if (count > most_listed) log_line(fmt::format("... and {} more like these", count - most_listed));
}

void require_a_usable_stage(const std::vector<stage_summary>& stages) {
  if (std::ranges::any_of(stages, restores)) return;
  log_stages(stages, false);
  fail("nothing usable was recorded: every stage always runs");
}

void log_time_saved(const std::vector<stage_summary>& stages, const machine_record& machine, bool checked) {
  std::uint64_t running = 0;
  std::uint64_t restoring = 0;
  for (const stage_summary& stage : stages) {
    running += restores(stage) ? stage.running : 0;
    restoring += restores(stage) ? stage.restoring : 0;
  }
  if (!checked) {
    return log_line(
        fmt::format("time saved: up to {}; restoring was not tried", time_text(running, machine)));
  }
  log_line(fmt::format("time saved: {}: these stages took {} to run and {} to restore",
                       time_text(running - std::min(running, restoring), machine), time_text(running),
                       time_text(restoring)));
}

// ---- The capture

void check_records(const std::string& path) {
  const archive written(path);
  progress clock;
  check_all_records(written, written.index(), [&] {
    if (clock.is_due()) log_line("reading the new archive back");
    stop_if_asked();
  });
}

void capture_graphs(starter& command, const std::string& candidate, const destination& target, bool checks) {
  stories first = command.take_unstaged();
  const index_record index = assemble(number_processes(first), candidate);
  require_usable_graphs(index);
  check_records(candidate);
  stories second;
  if (checks) {
    log_line("checking: the command starts again, from the new archive");
    if (!command.check(candidate).empty())
      fail("only the second start began a stage. The command must start the same way each time");
    second = command.take_unstaged();
    check_second_start(second);
  }

  const file whole = file::open_regular(candidate);
  const std::string path = target.path_for(index.machine);
  publish(whole, path);
  log_line(fmt::format("wrote {} ({}{})", path, size_text(whole.size()),
                       index.ranks.size() == 1 ? "" : ", " + processes_text(index.ranks.size())));
  log_graphs(index, checks ? &second : nullptr);
}

void capture_in(const std::string& folder, const options& chosen) {
  const destination target(chosen.archive);
  starter command(chosen, folder);
  log_line(
      chosen.no_check
          ? "recording; the archive will not be checked by a second start"
          : "recording. The command runs twice: now, and then to check the archive (--no-check skips that)");
  const stories first = command.record();
  const std::string candidate = folder + "/candidate.medusa";
  if (first.empty()) return capture_graphs(command, candidate, target, !chosen.no_check);
  const std::vector<const process_story*> ranks = choose_ranks(first);
  const index_record index = assemble(ranks, candidate);
  std::vector<stage_summary> stages = summarise(index);
  require_a_usable_stage(stages);

  if (chosen.no_check) {
    check_records(candidate);
  } else {
    log_line("checking: the command starts again, from the new archive");
    const stories second = command.check(candidate);
    for (const process_story* rank : ranks) add_results(stages, check_rank(*rank, second, command));
    require_a_usable_stage(stages);
  }

  const file whole = file::open_regular(candidate);
  const std::string path = target.path_for(index.machine);
  publish(whole, path);
  const std::uint32_t world_size = index.ranks.front().world_size;
  log_line(fmt::format("wrote {} ({}{})", path, size_text(whole.size()),
                       world_size == 1 ? "" : fmt::format(", {} of {} ranks", ranks.size(), world_size)));
  log_stages(stages, true);
  log_stages(stages, false);
  log_time_saved(stages, index.machine, !chosen.no_check);
}

}  // namespace

int capture(const options& chosen) {
  return supervise([&](const std::string& folder) {
    try {
      capture_in(folder, chosen);
    } catch (const error& problem) {
      fail("capture failed: {}", problem.what());
    }
    return 0;
  });
}

}  // namespace medusa::cli
