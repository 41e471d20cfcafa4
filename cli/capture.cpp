#include <algorithm>
#include <filesystem>

#include "cli/assembly.hpp"
#include "cli/commands.hpp"
#include "cli/destination.hpp"
#include "cli/origin.hpp"
#include "cli/other_hosts.hpp"
#include "cli/output.hpp"
#include "cli/probe.hpp"
#include "cli/proof.hpp"
#include "cli/summary.hpp"
#include "cli/supervisor.hpp"
#include "cli/unstaged.hpp"
#include "serialization/archive.hpp"
#include "serialization/evidence_text.hpp"
#include "serialization/full_check.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

namespace fs = std::filesystem;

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
  capture_job(const options& chosen, const std::string& folder, capture_lock& lock)
      : chosen_(chosen),
        target_(chosen.archive),
        hosts_(chosen, target_, lock),
        command_(chosen, folder, &hosts_),
        candidate_(folder + "/candidate.medusa") {}

  void run() {
    try {
      if (chosen_.no_ranks) return follow_other_hosts();
      capture_here();
      log_plan();
      log_line(fmt::format("to start from it: medusa run {} -- COMMAND...", chosen_.archive));
    } catch (const std::exception& problem) {
      hosts_.report_failure(problem.what());
      throw;
    }
  }

 private:
  // The head of a cluster may only hand work to the other hosts. It has nothing to record, but they need it
  // in each of their starts.
  void follow_other_hosts() {
    log_line("this host has no ranks, so the command starts as often as the other hosts need it");
    do {
      static_cast<void>(command_.record({}));
    } while (hosts_.wait_for_next_step() == starting_step);
    hosts_.meet(publishing_step);
    log_line(fmt::format("the other hosts are writing their archives to {}", target_.folder()));
  }

  void capture_here() {
    command_.announce(chosen_.no_check
                          ? "recording: no second start will check the archive"
                          : fmt::format("recording a normal start. The command runs twice, or up to {} times "
                                        "if it fills a cache or the starts differ",
                                        most_starts),
                      chosen_.no_check ? 0 : 1);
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

  index_record write(const std::vector<const process_story*>& ranks, const evidence_record& evidence) {
    fs::remove(candidate_);
    origin_ = take_origin(chosen_.command, command_.whole_start(), ranks);
    origin_.lacks_other_hosts = hosts_.is_alone();
    return assemble(ranks, candidate_, evidence, &command_.whole_start(), &origin_);
  }

  void publish_candidate(const index_record& index, const std::string& processes) {
    const file whole = file::open_regular(candidate_);
    hosts_.meet(publishing_step);
    const std::string path = target_.publish(whole, index, origin_);
    log_line(fmt::format("wrote {} ({}{})", path, size_text(whole.size()), processes));
    target_.tidy_up(path, origin_, request_for(chosen_.command).program);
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
    command_.announce("recording again, to see whether the probe's output repeats", 0);
    require_repeatable_probe(normal.probe_output, command_.record({}).probe_output);
    fail("the probe's output differs when the command starts from the archive: {}",
         first_difference(normal.probe_output, restored.probe_output));
  }

  void capture_plan(const finished_start& first) {
    evidence_record evidence{check_level::unchecked, 1};
    if (!chosen_.no_check) {
      command_.announce("checking: the command starts again, with the start plan's caches", 0);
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
      command_.announce("checking: the command starts again, from the new archive", 0);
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
  other_hosts hosts_;
  starter command_;
  std::string candidate_;
  origin_record origin_;  // the candidate's
};

// Returns true if an archive fits by the time that this capture has its turn.
bool finds_archive(const options& chosen, const local_gpus& gpus, capture_lock& lock) {
  lock.acquire(chosen, gpus);
  const forecast found = forecast_for(chosen, gpus);
  log_line(found.text + (found.fits ? ", so nothing is captured" : ""));
  for (const std::string& line : found.unreadable) log_line(line);
  return found.fits;
}

// The command may reach another driver than this process does, or change its own software as it runs.
void warn_unless_it_fits(const options& chosen, const local_gpus& gpus) {
  const forecast found = forecast_for(chosen, gpus);
  if (!found.fits) log_line("warning: the next --if-missing will capture again: " + found.text);
}

}  // namespace

int capture(const options& chosen) {
  // This first look needs no folder that can be written, not even a temporary one.
  const local_gpus gpus = chosen.if_missing ? find_gpus(chosen.emulate) : local_gpus();
  if (const forecast found = chosen.if_missing ? forecast_for(chosen, gpus) : forecast(); found.fits) {
    log_line(found.text + ", so nothing is captured");
    return 0;
  }
  return supervise([&](const std::string& folder) {
    try {
      capture_lock lock;
      if (chosen.if_missing && finds_archive(chosen, gpus, lock)) return 0;
      capture_job(chosen, folder, lock).run();
      if (chosen.if_missing && lock.is_held()) warn_unless_it_fits(chosen, gpus);
    } catch (const error& problem) {
      fail("capture failed: {}", problem.what());
    }
    return 0;
  });
}

}  // namespace medusa::cli
