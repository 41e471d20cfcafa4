#include "cli/start.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "cli/environment.hpp"
#include "cli/installation.hpp"
#include "cli/other_hosts.hpp"
#include "cli/output.hpp"
#include "cli/probe.hpp"
#include "cli/process_tree.hpp"
#include "cli/ready_url.hpp"
#include "cli/supervisor.hpp"
#include "serialization/milestones.hpp"
#include "serialization/unstaged.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::cli {

constexpr std::string_view checking_activity = "checking";

class starter::start {
 public:
  // `activity` is "recording" or "checking".
  start(starter& owner, const char* activity)
      : owner_(owner),
        chosen_(owner.chosen_),
        activity_(activity),
        folder_(fmt::format("{}/start-{}", owner.folder_, ++owner.starts_)) {
    make_folder(folder_);
    set_for_start(settings::journal, folder_);
    if (!chosen_.ready_url.empty()) url_.emplace(chosen_.ready_url);
    // If the input is a file, all starts read the same.
    if (owner.input_position_ >= 0) lseek(STDIN_FILENO, owner.input_position_, SEEK_SET);
  }

  // The stories keep their journals open, so only the room of those that are no longer needed is given back.
  ~start() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }
  start(const start&) = delete;
  start& operator=(const start&) = delete;

  void set_for_start(const std::string& name, const std::string& value) { variables_[name] = value; }

  void give_private_caches(const std::set<std::string>& variables) {
    for (const std::string& variable : variables) {
      const std::string folder = fmt::format("{}/cache-{}", folder_, variables_.size());
      make_folder(folder);
      set_for_start(variable, folder);
    }
    if (!variables.empty()) owner_.planner_.fill_caches(variables_);
  }

  finished_start run(evidence_plan plan) {
    plan.takes_requests = plan.compares && (url_ || !chosen_.probe.empty());
    write_plan(folder_, plan);
    meet_other_hosts(starting_step);
    if (url_ && url_->answers_now()) {
      fail("{} answers before the command has started. Stop the server that is there", chosen_.ready_url);
    }
    stop_if_asked();
    process_tree tree;
    try {
      run_in(tree, plan);
    } catch (const error& problem) {
      if (owner_.hosts_ == nullptr || !owner_.hosts_->has_joined()) throw;
      // The other hosts learn the cause before their ranks lose this host's. The error loses its type,
      // because one host cannot try a start again by itself.
      owner_.hosts_->report_failure(problem.what());
      throw error(problem.what());
    }
    return std::move(result_);
  }

 private:
  void run_in(process_tree& tree, const evidence_plan& plan) {
    file_watch files(folder_);
    const auto members = [&] { return tree.members(); };
    const std::uint64_t began = boot_time();
    tree.start(chosen_.command, [&] {
      for (const auto& [name, value] : variables_) set_variable(name.c_str(), value);
    });
    const progress clock;
    const auto is_ready = [&] {
      if (files.is_due()) files.sample(members);
      files_opened_ = files.files_so_far();
      return is_over(tree);
    };
    wait_until(is_ready, "was not ready", [&] { return state_text(clock.seconds()); });
    result_.seconds = clock.seconds();
    const start_times times = measure_start(folder_, began, boot_time(), stories_);
    files.sample(members);
    if (plan.takes_requests) ask_all(request::take_state, "its memory is being compared");
    meet_other_hosts("ready");
    if (!chosen_.probe.empty()) result_.probe_output = run_probe(chosen_, tree, folder_, activity_);
    meet_other_hosts("probed");
    if (plan.takes_requests) ask_all(request::finish, "its graphs are being replayed");
    if (stories_.empty()) read_unstaged();
    // The engines' plugins look for this file, so that being stopped does not print as a crash.
    const file stopping(folder_ + "/stopping", O_WRONLY | O_CREAT, 0600);
    meet_other_hosts("stopping");
    if (tree.stop()) fail("interrupted");
    owner_.planner_.add_start(files.result(), times, stories_, activity_ == checking_activity);
  }

  [[nodiscard]] std::string name() const {
    return fmt::format("start {} of {}", owner_.starts_, std::max(owner_.planned_starts_, owner_.starts_));
  }

  void meet_other_hosts(const char* step) const {
    if (owner_.hosts_ != nullptr) owner_.hosts_->meet(step);
  }

  static void make_folder(const std::string& path) {
    if (mkdir(path.c_str(), 0700) != 0) fail_with_errno("cannot make " + path);
  }

  void wait_until(const std::function<bool()>& is_done, const char* otherwise,
                  const std::function<std::string()>& state) {
    progress clock;
    while (!is_done()) {
      if (chosen_.timeout != 0 && clock.seconds() > chosen_.timeout)
        fail("the command {} after {} s of {}: {}", otherwise, chosen_.timeout, activity_, state());
      if (clock.is_due())
        log_line(fmt::format("{}, {} for {:.0f} s: {}", name(), activity_, clock.seconds(), state()));
      stop_if_asked(std::chrono::milliseconds(25));
    }
  }

  // Waits for each process that is still there to serve the request.
  void ask_all(request which, const char* meanwhile) {
    make_request(folder_, which);
    const auto is_served = [&] {
      const bool all_have = std::ranges::all_of(stories_, [&](const process_story& story) {
        return story.last_served >= which || !story.journal.is_writer_alive();
      });
      read_journals();
      return all_have;
    };
    wait_until(is_served, "had not answered Medusa", [&] { return meanwhile; });
  }

  void read_on(process_story& story) {
    story.read_on([&](const std::string& message) { owner_.warn(message); });
  }

  // Returns the places in `stories_` of the ranks that have ended, of a job that has several.
  [[nodiscard]] std::vector<std::size_t> ended_ranks() const {
    std::vector<std::size_t> ended;
    for (std::size_t i = 0; !lost_ && i < stories_.size(); ++i) {
      const process_story& story = stories_[i];
      if (story.began && story.began->world_size > 1 && !story.journal.is_writer_alive()) ended.push_back(i);
    }
    return ended;
  }

  // The other ranks may wait for a lost one for ever, or fail without naming it. If several have ended since
  // the last look, the first is not known.
  void note_lost_ranks(std::vector<std::size_t> ended) {
    std::erase_if(ended, [&](std::size_t i) { return stories_[i].ready; });
    if (ended.empty() || ended.size() == stories_.size()) return;
    lost_.emplace();
    for (const std::size_t i : ended)
      lost_->name += fmt::format("{}rank {}", lost_->name.empty() ? "" : " or ", stories_[i].began->rank);
  }

  // The journals are read after the other signs, so that they hold all that came before those.
  bool is_over(process_tree& tree) {
    const std::optional<int> ending = tree.ending();
    const bool answered = url_ && url_->poll();
    const std::vector<std::size_t> ended = ended_ranks();
    read_journals();
    note_lost_ranks(ended);
    if (owner_.hosts_ != nullptr) owner_.hosts_->watch(stories_, files_opened_);
    if (answered || (chosen_.no_ranks && !url_ && owner_.hosts_->next_step())) return true;
    // A program that fails after it became ready would have been stopped a moment later.
    if (!url_ && !stories_.empty() && std::ranges::all_of(stories_, &process_story::ready)) return true;
    if (!ending && lost_ && timeout_for_lost_ranks_ != 0 &&
        lost_->clock.seconds() > static_cast<double>(timeout_for_lost_ranks_)) {
      fail("{} ended before it was ready, and the command was still {} {} s later ({})", lost_->name,
           activity_, timeout_for_lost_ranks_, settings::peer_timeout);
    }
    if (!ending) return false;
    if (*ending != 0) {
      const std::string what =
          fmt::format("{} {} while {}{}", in_quotes(chosen_.command.front()), ending_text(*ending), activity_,
                      lost_ ? fmt::format(", after {} had ended", lost_->name) : "");
      if (std::ranges::any_of(stories_, &process_story::has_begun_replays)) throw failed_in_replays(what);
      throw error(what);
    }
    for (const process_story& story : stories_) {
      if (!story.ready && story.journal.ends_in_a_part()) {
        fail(
            "the command exited while one of its processes was writing its journal, or after one was killed");
      }
    }
    return true;
  }

  void read_journals() {
    // One journal's news can mean that another exists: no rank is ready before all have theirs.
    do {
      for (process_story& story : stories_) read_on(story);
    } while (open_new_journals());
  }

  [[nodiscard]] std::vector<std::string> unstaged_journals() const {
    const std::string folder = folder_ + unstaged::journal_folder;
    return access(folder.c_str(), F_OK) == 0 ? journals_in(folder) : std::vector<std::string>();
  }

  void read_unstaged() {
    for (const std::string& path : unstaged_journals()) read_on(result_.unstaged.emplace_back(path));
  }

  bool open_new_journals() {
    const std::size_t before = stories_.size();
    for (const std::string& path : journals_in(folder_)) {
      if (paths_.insert(path).second) stories_.emplace_back(path);
    }
    return stories_.size() != before;
  }

  [[nodiscard]] std::string state_text(double seconds) const {
    constexpr double usual_seconds_of_importing = 60;
    std::size_t stages = 0;
    for (const process_story& story : stories_)
      stages = std::max(stages, story.stages.size() + story.checked.size());
    std::string done = stories_.empty()
                           ? count_text(files_opened_, "file") + " opened, and no stage has begun"
                           : count_text(stages, "stage") + " done";
    if (url_) return fmt::format("{}; waiting for {} ({})", done, chosen_.ready_url, url_->last_answer());
    if (chosen_.no_ranks) return "waiting for the other hosts' ranks";
    if (stories_.empty() && access((folder_ + unstaged::journal_folder).c_str(), F_OK) == 0) {
      return done +
             ", but graphs have been instantiated; waiting for the command to exit. A server with no Medusa "
             "calls needs --ready-url";
    }
    const bool has_timed_out = chosen_.timeout != 0 && seconds > chosen_.timeout;
    if (stories_.empty() && seconds < usual_seconds_of_importing && !has_timed_out) return done;
    if (stories_.empty()) {
      return done +
             "; waiting for medusa_ready, or for the command to exit. A server with no Medusa calls needs "
             "--ready-url";
    }
    if (stories_.size() == 1) return done + "; waiting for medusa_ready, or for the command to exit";
    return fmt::format("{}; {} of {} processes have called medusa_ready{}", done,
                       std::ranges::count_if(stories_, &process_story::ready), stories_.size(),
                       last_rank_text());
  }

  // Names the rank that is furthest behind, if there is just one.
  [[nodiscard]] std::string last_rank_text() const {
    const auto progress_of = [](const process_story& story) {
      return std::pair(story.stages.size() + story.checked.size(), story.ready);
    };
    const process_story& last = *std::ranges::min_element(stories_, {}, progress_of);
    if (!last.began || last.began->world_size == 1 ||
        std::ranges::count(stories_, progress_of(last), progress_of) != 1)
      return "";
    return fmt::format(", and rank {} is behind the others", last.began->rank);
  }

  struct lost_rank {
    std::string name;
    progress clock;  // since it ended
  };

  starter& owner_;
  const options& chosen_;
  const char* activity_;
  std::string folder_;
  std::optional<ready_poller> url_;
  std::set<std::string> paths_;
  std::map<std::string, std::string> variables_;
  std::optional<lost_rank> lost_;
  std::uint64_t timeout_for_lost_ranks_ = settings::vote_timeout_seconds();
  std::size_t files_opened_ = 0;
  finished_start result_;
  stories& stories_ = result_.processes;
};

starter::starter(const options& chosen, std::string folder, other_hosts* hosts)
    : chosen_(chosen),
      folder_(std::move(folder)),
      hosts_(hosts),
      input_position_(lseek(STDIN_FILENO, 0, SEEK_CUR)),
      planner_(chosen.command, folder_, [this](const std::string& message) { warn(message); }) {
  (void)settings::address_range();
  for (const char* name : {settings::archive, settings::journal, settings::disable, settings::strict,
                           settings::report, settings::timeline})
    unsetenv(name);
  // The engines' plugins admit an untested model only in a capture that compares.
  if (chosen.no_check) set_variable("MEDUSA_NO_CHECK", "1");
  preload_library();
  preload_open_log();
  if (chosen.emulate) put_emulator_on_library_path();
}

void starter::announce(const std::string& purpose, std::uint32_t further) {
  planned_starts_ = starts_ + 1 + further;
  log_line(fmt::format("start {} of {}, {}", starts_ + 1, planned_starts_, purpose));
}

finished_start starter::record(evidence_plan plan) { return start(*this, "recording").run(std::move(plan)); }

finished_start starter::check(const std::string& archive, evidence_plan plan,
                              const std::set<std::string>& cache_variables) {
  start checking(*this, "checking");
  if (!archive.empty()) checking.set_for_start(settings::archive, archive);
  checking.give_private_caches(cache_variables);
  return checking.run(std::move(plan));
}

void starter::warn(const std::string& message) {
  if (warned_.insert(message).second) log_line("warning: " + message);
}

}  // namespace medusa::cli
