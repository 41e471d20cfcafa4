#include "capture/recorder.hpp"

#include <algorithm>

#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa {

void recorder::prepare_memory() {
  std::call_once(memory_prepared_, [&] {
    try {
      process_.memory.start(settings::address_range(), {});
    } catch (const error& failure) {
      const std::lock_guard lock(mutex_);
      memory_failure_ = failure.what();
    }
  });
}

void recorder::note_freed(const allocation& freed) {
  const std::lock_guard lock(mutex_);
  if (const auto used = graph_buffers_.extract(freed.serial))
    freed_.push_back(
        fmt::format("{} uses {}, which was freed afterwards", used.mapped(), describe(freed.record)));
}

void recorder::note_loaded(void* module_or_library) {
  const module_pointer module = process_.modules.by_handle(module_or_library);
  if (!module || !process_.modules.would_be_adopted(module)) return;
  const std::lock_guard lock(mutex_);
  warnings_.push_back(
      fmt::format("the program loads an image from {} that a stage has loaded too. After a restore the two "
                  "are one module, with one copy of each global. Load it once, or both times outside stages",
                  in_quotes(module->origin)));
}

void recorder::note_write_elsewhere(range written) {
  const std::lock_guard lock(mutex_);
  written_elsewhere_.add(written);
}

void recorder::note_progress() {
  const std::lock_guard lock(mutex_);
  for (std::string& warning : std::exchange(freed_, {})) warnings_.push_back(std::move(warning));
}

void recorder::refuse_all(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (refusal_.empty()) refusal_ = reason;
}

void recorder::open_journal() {
  if (journal_) return;
  journal_.emplace(folder_);
  context_.emplace(process_, seen_, *journal_);
  audit_.emplace(process_, *journal_);
}

void recorder::append(journal_entry entry) {
  waiting_.push_back(std::move(entry));
  if (!has_begun_ && process_.memory.is_serving()) {
    const rank_group& ranks = process_.declared.ranks;
    journal_->append(process_began{ranks.rank, ranks.world_size, capture_id_, process_.machine(),
                                   process_.memory.addresses()});
    has_begun_ = true;
  }
  if (!has_begun_) return;
  std::unique_lock lock(mutex_);
  for (std::string& warning : std::exchange(warnings_, {}))
    waiting_.insert(waiting_.begin(), warning_given{std::move(warning)});
  lock.unlock();
  for (const journal_entry& one : std::exchange(waiting_, {})) journal_->append(one);
}

void recorder::guarded(const std::function<void()>& work) {
  if (has_failed_) return;
  try {
    work();
  } catch (const std::exception& failure) {
    has_failed_ = true;
    stage_.reset();
    try {
      open_journal();
      journal_->append(recording_failed{failure.what()});
    } catch (const std::exception&) {
      log_line(fmt::format("recording has failed: {}", failure.what()));
    }
  }
}

void recorder::begin_stage(const std::string& name, std::uint32_t number, const void* caller) {
  // The journal exists before the vote, so that the command knows of all ranks before one is ready.
  guarded([&] { open_journal(); });
  if (number == 0) capture_id_ = random_number();
  const ballot own{stage_identity(name, number), capture_id_, stance::recording, 0, process_.peers.token()};
  const std::vector<ballot> ballots = process_.declared.ranks.vote(own, name);
  capture_id_ = ballots.front().capture_id;
  number_ = number;

  guarded([&] {
    for (std::size_t rank = 0; rank < ballots.size(); ++rank) {
      if (ballots[rank].position != stance::recording)
        fail("rank {} is not running under `medusa capture`", rank);
      if (ballots[rank].stage != own.stage)
        fail("rank {} began another stage than {}", rank, in_quotes(name));
    }
    if (process_.devices.current()) prepare_memory();
    note_progress();
    {
      const std::lock_guard lock(mutex_);
      if (!memory_failure_.empty()) throw error(memory_failure_);
    }
    append(memory_held{process_.memory.take_peak()});
    placements_ = process_.memory.place_live();
    stage_.emplace(*context_, name, number + 1, ballots, caller);
  });
}

bool recorder::end_stage(bool succeeded, const digest& values) {
  bool was_saved = false;
  guarded([&] {
    {
      const std::lock_guard lock(mutex_);
      if (!memory_failure_.empty()) throw error(memory_failure_);
      if (!refusal_.empty()) stage_->refuse(refusal_);
    }
    recorded_stage recorded = stage_->finish(succeeded);
    recorded.entry.values = values;
    for (const placement& one : process_.memory.place_live()) placements_.push_back(one);
    append(stage_recorded{recorded.entry, std::exchange(placements_, {})});

    const auto prefix = [&] { return fmt::format("in stage {}, ", in_quotes(recorded.entry.name)); };
    if (recorded.entry.always_runs.empty()) {
      for (const std::string& warning : recorded.warnings) append(warning_given{prefix() + warning});
      try {
        for (const auto& [module, device] : recorded.modules) audit_->watch_globals(module, device);
        audit_->after_stage(recorded.entry.name, number_, stage_->memory_at_begin());
      } catch (const error& failure) {
        append(warning_given{prefix() + "earlier buffers could not be checked: " + failure.what()});
      }
      const std::lock_guard lock(mutex_);
      graph_buffers_.merge(recorded.graph_buffers);
      was_saved = true;
    }
    stage_.reset();
  });
  return was_saved;
}

void recorder::ready() {
  if (!journal_) return log_line("this process is ready without a stage, which does not end the capture");
  if (std::exchange(is_ready_, true)) return;
  guarded([&] {
    if (!process_.memory.is_serving()) fail("the program became ready without using a GPU");
    note_progress();
    append(memory_held{process_.memory.take_peak()});
    try {
      audit_->at_ready();
    } catch (const error& failure) {
      append(warning_given{fmt::format("earlier buffers could not be checked at ready: {}", failure.what())});
    }
    append(became_ready{});
  });
}

void recorder::at_exit() {
  if (!journal_ || is_ready_) return;
  guarded([&] {
    if (!has_begun_) fail("no CUDA context was current in any stage");
    append(memory_held{process_.memory.take_peak()});
  });
}

}  // namespace medusa
