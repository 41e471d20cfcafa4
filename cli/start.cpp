#include "cli/start.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "cli/installation.hpp"
#include "cli/output.hpp"
#include "cli/process_tree.hpp"
#include "cli/ready_url.hpp"
#include "cli/supervisor.hpp"
#include "serialization/unstaged.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

struct listener {
  process_story& story;
  starter& owner;

  void operator()(process_began& began) const { story.began = std::move(began); }
  void operator()(const became_ready&) const { story.ready = true; }
  void operator()(const graphs_withdrawn&) const { story.stages.clear(); }
  void operator()(const warning_given& warning) const { owner.warn(warning.message); }

  void operator()(const recording_failed& failure) const {
    if (story.ready) return;
    const bool has_peers = story.began && story.began->world_size > 1;
    fail("{}{}", has_peers ? fmt::format("rank {}: ", story.began->rank) : "", failure.message);
  }

  void operator()(stage_recorded& recorded) const {
    if (story.ready) return owner.warn("stages that end after medusa_ready are not saved");
    if (!story.began) fail("a journal has a stage before its process began");
    story.stages.push_back(std::move(recorded.stage));
    story.placements.insert(story.placements.end(), recorded.placements.begin(), recorded.placements.end());
  }

  // It counts for all stages so far, so earlier ones never hold less than later ones.
  void operator()(const memory_held& held) const {
    if (story.ready) return;
    for (auto stage = story.stages.rbegin(); stage != story.stages.rend(); ++stage) {
      if (stage->memory.held_later >= held.bytes) break;
      stage->memory.held_later = held.bytes;
    }
  }

  void operator()(stage_checked& checked) const {
    if (!story.ready) story.checked.push_back(std::move(checked));
  }

  void operator()(const contents_seen& seen) const {
    if (!story.ready) story.contents[seen.subject] = seen;
  }
};

}  // namespace

// A journal's name begins with it.
process_story::process_story(const std::string& path)
    : journal(path), process_id(std::strtol(&path[path.rfind('/') + 1], nullptr, 10)) {}

class starter::start {
 public:
  // `activity` is "recording" or "checking".
  start(starter& owner, const char* activity)
      : owner_(owner), chosen_(owner.chosen_), activity_(activity), folder_(owner.folder_ + '/' + activity) {
    if (mkdir(folder_.c_str(), 0700) != 0) fail_with_errno("cannot make " + folder_);
    set_variable(settings::journal, folder_);
    if (!chosen_.ready_url.empty()) probe_.emplace(chosen_.ready_url);
  }

  stories run() {
    if (probe_ && probe_->answers_now()) {
      fail("{} answers before the command has started. Stop the server that is there", chosen_.ready_url);
    }
    stop_if_asked();
    process_tree tree;
    tree.start(chosen_.command);
    progress clock;
    while (!is_over(tree)) {
      if (chosen_.timeout != 0 && clock.seconds() > chosen_.timeout) {
        fail("the command was not ready after {} s of {}: {}", chosen_.timeout, activity_, state_text());
      }
      if (clock.is_due())
        log_line(fmt::format("{} for {:.0f} s: {}", activity_, clock.seconds(), state_text()));
      stop_if_asked(std::chrono::milliseconds(25));
    }
    if (stories_.empty()) read_unstaged();
    if (tree.stop()) fail("interrupted");
    return std::move(stories_);
  }

 private:
  // The journals are read after the other signs, so that they hold all that came before those.
  bool is_over(process_tree& tree) {
    const std::optional<int> ending = tree.ending();
    const bool answered = probe_ && probe_->poll();
    read_journals();
    if (answered) return true;
    // A program that fails after it became ready would have been stopped a moment later.
    if (!probe_ && !stories_.empty() && std::ranges::all_of(stories_, &process_story::ready)) return true;
    if (!ending) return false;
    if (*ending != 0)
      fail("{} {} while {}", in_quotes(chosen_.command.front()), ending_text(*ending), activity_);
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
      for (process_story& story : stories_) {
        for (journal_entry& entry : story.journal.read_new_entries())
          std::visit(listener{story, owner_}, entry);
      }
    } while (open_new_journals());
  }

  [[nodiscard]] std::vector<std::string> unstaged_journals() const {
    const std::string folder = folder_ + unstaged::journal_folder;
    return access(folder.c_str(), F_OK) == 0 ? journals_in(folder) : std::vector<std::string>();
  }

  void read_unstaged() {
    for (const std::string& path : unstaged_journals()) {
      process_story& story = owner_.unstaged_.emplace_back(path);
      for (journal_entry& entry : story.journal.read_new_entries())
        std::visit(listener{story, owner_}, entry);
    }
  }

  bool open_new_journals() {
    const std::size_t before = stories_.size();
    for (const std::string& path : journals_in(folder_)) {
      if (paths_.insert(path).second) stories_.emplace_back(path);
    }
    return stories_.size() != before;
  }

  [[nodiscard]] std::string state_text() const {
    std::size_t stages = 0;
    for (const process_story& story : stories_)
      stages = std::max(stages, story.stages.size() + story.checked.size());
    const std::string done = stories_.empty() ? "no stage has begun" : count_text(stages, "stage") + " done";
    if (probe_) return fmt::format("{}; waiting for {} ({})", done, chosen_.ready_url, probe_->last_answer());
    if (stories_.empty() && access((folder_ + unstaged::journal_folder).c_str(), F_OK) == 0) {
      return done +
             ", but graphs have been instantiated; waiting for the command to exit. A server with no Medusa "
             "calls needs --ready-url";
    }
    if (stories_.size() <= 1) return done + "; waiting for medusa_ready, or for the command to exit";
    return fmt::format("{}; {} of {} processes have called medusa_ready", done,
                       std::ranges::count_if(stories_, &process_story::ready), stories_.size());
  }

  starter& owner_;
  const options& chosen_;
  const char* activity_;
  std::string folder_;
  std::optional<ready_probe> probe_;
  std::set<std::string> paths_;
  stories stories_;
};

starter::starter(const options& chosen, std::string folder)
    : chosen_(chosen), folder_(std::move(folder)), input_position_(lseek(STDIN_FILENO, 0, SEEK_CUR)) {
  (void)settings::address_range();
  for (const char* name :
       {settings::archive, settings::disable, settings::strict, settings::report, settings::timeline})
    unsetenv(name);
  preload_library();
  if (chosen.emulate) put_emulator_on_library_path();
}

stories starter::record() { return start(*this, "recording").run(); }

stories starter::check(const std::string& archive) {
  // If the input is a file, both starts read the same.
  if (input_position_ >= 0) lseek(STDIN_FILENO, input_position_, SEEK_SET);
  set_variable(settings::archive, archive);
  return start(*this, "checking").run();
}

void starter::warn(const std::string& message) {
  if (warned_.insert(message).second) log_line("warning: " + message);
}

}  // namespace medusa::cli
