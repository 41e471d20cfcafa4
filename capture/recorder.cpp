#include "capture/recorder.hpp"

#include <algorithm>

#include "capture/stage_repair.hpp"
#include "capture/verified_archive.hpp"
#include "runtime/ranks/rank_wait.hpp"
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

// A later buffer may reuse the memory that a stage freed, and keep the old bytes where the program leaves it
// uninitialised. Those bytes would be the same in every normal start and missing from a restored one, so the
// comparison would report a difference. Random bytes count as noise instead.
void recorder::scramble(const allocation& freed, CUstream stream) {
  const range addresses = freed.addresses();
  const bool has_bytes = freed.kind() == memory_kind::device || freed.kind() == memory_kind::pinned;
  CUcontext context = process_.devices.context_or_null(freed.device);
  // A larger buffer shares no granule, so its memory goes back to the driver.
  if (!witness_ || !has_bytes || freed.record.exported || context == nullptr ||
      addresses.size >= process_.devices.at(freed.device).granule)
    return;
  try {
    const std::uint64_t pattern = random_number();
    // A free in stream order must not wait. The buffer's addresses are padded to a multiple of 512 bytes.
    if (stream != nullptr)
      return MEDUSA_CUDA(cuMemsetD32Async, addresses.address, pattern, round_up(addresses.size, 4) / 4,
                         stream);
    if (!process_.captures.synchronize(context)) return;
    std::string bytes;
    while (bytes.size() < addresses.size)
      bytes.append(reinterpret_cast<const char*>(&pattern), sizeof pattern);
    process_.devices.write(freed.device, addresses.address,
                           std::string_view(bytes).substr(0, addresses.size));
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): the program's own call will meet the same failure
  }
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
  const digest image = process_.modules.describe(module).image;
  for (const module_pointer& older : process_.modules.in_use()) {
    if (older->stage_id == 0 || older->image_size != module->image_size ||
        process_.modules.describe(older).image != image)
      continue;
    const std::lock_guard lock(mutex_);
    notes_.emplace_back(stage_objection{
        older->stage_id - 1,
        fmt::format(
            "it loads an image from {} that the program loads again later. After a restore the two are one "
            "module, with one copy of each global. Load it once, or both times outside stages",
            in_quotes(module->origin))});
  }
}

void recorder::note_progress() {
  const std::lock_guard lock(mutex_);
  for (std::string& warning : std::exchange(freed_, {}))
    notes_.emplace_back(warning_given{std::move(warning)});
}

void recorder::refuse_all(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (refusal_.empty()) refusal_ = reason;
}

const evidence_plan& recorder::plan() { return plan_ ? *plan_ : plan_.emplace(read_plan(folder_)); }

std::optional<std::string> recorder::condition(std::uint32_t number, const std::string& key) {
  return verified_condition(plan(), process_, number, key);
}

bool recorder::is_noise(const std::string& name) { return is_verified_noise(plan(), process_, name); }

void recorder::open_journal() {
  if (journal_) return;
  journal_.emplace(folder_);
  context_.emplace(process_, seen_, *journal_);
  for (const stage_objection& one : plan().objections) objections_.emplace(one.stage, one.reason);
  for (const rank_plan& one : plan().ranks) {
    if (one.rank == process_.declared.ranks.rank) process_.modules.expect_images(one.earlier_modules);
  }
  if (plan().compares) witness_.emplace(process_, *journal_, folder_, plan());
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
  waiting_.insert(waiting_.begin(), notes_.begin(), notes_.end());
  notes_.clear();
  lock.unlock();
  for (const journal_entry& one : std::exchange(waiting_, {})) journal_->append(one);
}

void recorder::append_memory_held() {
  const std::uint64_t peak = process_.memory.take_peak();
  append(memory_held{counts_memory_ ? peak : 0});
}

void recorder::stop_counting_memory() {
  if (journal_) guarded([&] { append_memory_held(); });
  counts_memory_ = false;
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
  const std::vector<ballot> ballots = vote(process_.declared.ranks, own, name);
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
    append_memory_held();
    placements_ = process_.memory.place_live();
    if (witness_) {
      threads_.begin_stage();
      witness_->begin_stage();
    }
    stage_.emplace(*context_, name, number + 1, ballots, caller);
    if (objections_.contains(number)) stage_->must_run(objections_.at(number));
  });
}

void recorder::put_graph(const std::string& key, CUgraph graph, std::uint64_t instantiate_flags) {
  if (!stage_) return;
  stage_->put_graph(key, graph, instantiate_flags);
  if (!witness_) return;
  stage_->attempt(
      [&] { witness_->graphs().note_put(graph, stage_->record().graphs.back(), stage_->record()); });
}

void recorder::note_cache(const std::string& variable, bool was_filled) {
  guarded([&] { append(cache_noted{variable, was_filled, number_}); });
}

void recorder::repair() {
  if (stage_ && witness_ && witness_->watch() != nullptr)
    repair_stage(*context_, *stage_, *witness_->watch(), threads_);
}

stage_recorded recorder::finish_stage(bool succeeded, const range_set& written_by_others) {
  stage_watch* const watch = witness_ ? witness_->watch() : nullptr;
  repair();
  recorded_stage recorded = stage_->finish(succeeded);
  if (watch != nullptr && (is_saved(recorded.entry) || recorded.entry.would_differ)) {
    witness_->attempt("memory", [&] {
      stage_changes changes = watch->changes(written_by_others);
      changes.stage = number_;
      append(std::move(changes));
    });
  }
  std::vector<input_seen> inputs;
  if (is_saved(recorded.entry)) inputs = inputs_of(process_, recorded, watch);
  if (is_saved(recorded.entry)) {
    for (const std::string& warning : recorded.warnings)
      append(warning_given{fmt::format("in stage {}, {}", in_quotes(recorded.entry.name), warning)});
    const std::lock_guard lock(mutex_);
    graph_buffers_.merge(recorded.graph_buffers);
  }
  for (const placement& one : process_.memory.place_live()) placements_.push_back(one);
  return {std::move(recorded.entry), std::exchange(placements_, {}), std::move(inputs)};
}

bool recorder::end_stage(bool succeeded, const digest& values) {
  bool was_saved = false;
  guarded([&] {
    {
      const std::lock_guard lock(mutex_);
      if (!memory_failure_.empty()) throw error(memory_failure_);
      if (!refusal_.empty()) stage_->refuse(refusal_);
    }
    const range_set written_by_others = threads_.written_by_bystanders();
    stage_recorded recorded = finish_stage(succeeded, written_by_others);
    recorded.stage.values = values;
    const bool is_kept = is_saved(recorded.stage);
    append(std::move(recorded));
    if (witness_) witness_->end_stage(is_kept ? &stage_->record() : nullptr, written_by_others);
    threads_.end_stage();
    was_saved = is_kept;
    stage_.reset();
  });
  return was_saved;
}

void recorder::ready() {
  if (!journal_) return log_line("this process is ready without a stage, which does not end the capture");
  if (std::exchange(is_ready_, true)) return;
  guarded([&] {
    if (!process_.memory.is_serving())
      throw error(stage_refusal_.empty() ? "the program became ready without using a GPU"
                                         : "nothing can be recorded: " + stage_refusal_);
    note_progress();
    append_memory_held();
    if (witness_) witness_->ready();
    append(became_ready{});
  });
}

void recorder::at_exit() {
  if (!journal_ || is_ready_) return;
  guarded([&] {
    if (!has_begun_) fail("no CUDA context was current in any stage");
    append_memory_held();
  });
}

}  // namespace medusa
