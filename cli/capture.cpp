#include <algorithm>
#include <filesystem>

#include "cli/assembly.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "cli/probe.hpp"
#include "cli/proof.hpp"
#include "cli/summary.hpp"
#include "cli/supervisor.hpp"
#include "cli/unstaged.hpp"
#include "serialization/archive.hpp"
#include "serialization/evidence_text.hpp"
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

// ---- The capture

void check_records(const std::string& path) {
  const archive written(path);
  progress clock;
  check_all_records(written, written.index(), [&] {
    if (clock.is_due()) log_line("reading the new archive back");
    stop_if_asked();
  });
}

bool has_no_graphs(const finished_start& start) {
  return start.processes.empty() &&
         std::ranges::all_of(start.unstaged, [](const process_story& story) { return story.stages.empty(); });
}

class capture_job {
 public:
  capture_job(const options& chosen, const std::string& folder)
      : chosen_(chosen),
        target_(chosen.archive),
        command_(chosen, folder),
        candidate_(folder + "/candidate.medusa") {}

  void run() {
    log_line(chosen_.no_check
                 ? "recording; the archive will not be checked by a second start"
                 : "recording. The command runs twice or more: now, and then to check the archive "
                   "(--no-check skips that)");
    evidence_plan plan = chosen_.no_check ? evidence_plan() : first_plan();
    finished_start first = record_safely(command_, plan);
    if (has_no_graphs(first)) return capture_plan(first);
    if (first.processes.empty()) return capture_graphs(std::move(first));
    if (chosen_.no_check) {
      const recording normal(std::move(first));
      require_a_usable_stage(normal, nullptr);
      return publish_stages(normal, nullptr, {check_level::unchecked, 1});
    }
    proof starts(command_, candidate_, std::move(plan), std::move(first));
    starts.run();
    publish_stages(starts.normal(), starts.checked(), starts.evidence());
    log_caches(starts.normal(), starts.seconds_filling_caches());
  }

  void log_plan() const {
    const archive written(candidate_);
    for (const std::string& line : plan_lines(*get_plan(written), written.index().machine)) log_line(line);
  }

 private:
  index_record write(const std::vector<const process_story*>& ranks, const evidence_record& evidence) {
    fs::remove(candidate_);
    return assemble(ranks, candidate_, evidence, &command_.whole_start());
  }

  void publish_candidate(const index_record& index, const std::string& processes) {
    const file whole = file::open_regular(candidate_);
    const std::string path = target_.path_for(index.machine);
    publish(whole, path);
    log_line(fmt::format("wrote {} ({}{})", path, size_text(whole.size()), processes));
  }

  void publish_stages(const recording& normal, const checked_start* checked,
                      const evidence_record& evidence) {
    const index_record index = write(normal.ranks, evidence);
    if (checked == nullptr) check_records(candidate_);
    const std::uint32_t world_size = index.ranks.front().world_size;
    publish_candidate(index,
                      world_size == 1 ? "" : fmt::format(", {} of {} ranks", index.ranks.size(), world_size));
    log_summary(index, normal, checked);
  }

  // A program with no Medusa calls has no stage that could be made to run, so a difference fails the capture.
  void compare_probes(const finished_start& normal, const finished_start& restored) {
    if (normal.probe_output == restored.probe_output) return;
    log_line("recording again, to see whether the probe's output repeats");
    require_repeatable_probe(normal.probe_output, command_.record({}).probe_output);
    fail("the probe's output differs when the command starts from the archive: {}",
         first_difference(normal.probe_output, restored.probe_output));
  }

  void capture_plan(const finished_start& first) {
    evidence_record evidence{check_level::unchecked, 1};
    if (!chosen_.no_check) {
      log_line("checking: the command starts again, with the start plan's caches");
      const finished_start second = command_.check("", {}, command_.whole_start().cache_variables());
      if (!has_no_graphs(second))
        fail("only the second start made a stage or a graph. The command must start the same way each time");
      compare_probes(first, second);
      evidence = {.level = check_level::compared,
                  .starts = command_.starts(),
                  .probe_bytes = first.probe_output.size()};
    }
    publish_candidate(write({}, evidence), "");
    log_line(
        "no stage and no graph was recorded, so the archive holds the start plan alone. If the "
        "program has graphs, whatever starts it must pass on LD_PRELOAD and MEDUSA_JOURNAL");
  }

  void capture_graphs(finished_start first) {
    const std::vector<const process_story*> processes = number_processes(first.unstaged);
    index_record index = write(processes, {check_level::unchecked, 1});
    require_usable_graphs(index);
    check_records(candidate_);
    finished_start second;
    if (!chosen_.no_check) {
      log_line("checking: the command starts again, from the new archive");
      second = command_.check(candidate_, {});
      if (!second.processes.empty())
        fail("only the second start began a stage. The command must start the same way each time");
      check_second_start(second.unstaged);
      compare_probes(first, second);
      index = write(processes, {.level = check_level::compared,
                                .starts = command_.starts(),
                                .probe_bytes = first.probe_output.size()});
    }
    publish_candidate(index, index.ranks.size() == 1 ? "" : ", " + processes_text(index.ranks.size()));
    log_graphs(index, chosen_.no_check ? nullptr : &second.unstaged);
    for (const std::string& line : evidence_lines(index)) log_line(line);
  }

  const options& chosen_;
  destination target_;
  starter command_;
  std::string candidate_;
};

}  // namespace

int capture(const options& chosen) {
  return supervise([&](const std::string& folder) {
    try {
      capture_job job(chosen, folder);
      job.run();
      job.log_plan();
    } catch (const error& problem) {
      fail("capture failed: {}", problem.what());
    }
    return 0;
  });
}

}  // namespace medusa::cli
