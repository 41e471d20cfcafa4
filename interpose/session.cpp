#include "interpose/session.hpp"

#include <pthread.h>
#include <sys/uio.h>
#include <unistd.h>

#include "interpose/mode.hpp"
#include "support/scope_exit.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

constinit thread_local std::uint32_t thread_stage_id = 0;

template <typename... Arguments>
[[noreturn]] void out_of_order(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw api_failure(MEDUSA_INVALID_STATE, fmt::format(format, std::forward<Arguments>(arguments)...));
}

bool points_at_something(std::uint64_t address) {
  char byte = 0;
  const iovec copy{&byte, 1};
  const iovec source{pointer_to(address), 1};
  unsigned type = 0;
  return process_vm_readv(getpid(), &copy, 1, &source, 1, 0) == 1 ||
         MEDUSA_TRY(cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) == CUDA_SUCCESS;
}

// A value may point at a global or at other memory that is placed anew in each start. Only words that
// point at something count as such: text and numbers can look like addresses too.
std::string without_moving_pointers(std::string_view value, range fixed) {
  std::string bytes(value);
  for (std::size_t offset = 0; offset + 8 <= bytes.size(); offset += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[offset], sizeof word);

    if (word >> 32 != 0 && word >> 47 == 0 && !fixed.holds(word) && points_at_something(word))
      std::memset(&bytes[offset], 0, sizeof word);
  }
  return bytes;
}

}  // namespace

session::session() {
  const std::string journal = settings::text(settings::journal);
  if (!journal.empty()) process.modules.keep_images();
  if (current_mode() == mode::record) {
    graph_recorder_.emplace(process, recorder_.emplace(process, journal), journal);
    return;
  }
  const restore_options options{settings::text(settings::archive), settings::is_on(settings::strict),
                                settings::text(settings::report), settings::text(settings::timeline),
                                journal};
  unstaged_.emplace(process, restorer_.emplace(process, options).source(), options);
}

session& session::get() {
  static session& only = *new session();
  return only;
}

session& session::using_cuda() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, turn_off);
  resolve_functions(medusa::called_library::driver);
  return get();
}

std::uint32_t session::stage_id() { return thread_stage_id; }

bool session::prepare_memory() {
  if (recorder_) {
    recorder_->prepare_memory();
  } else {
    restorer_->source().prepare();
    unstaged_->prepare();
  }
  return process.memory.is_serving();
}

// A process that declares anything is one that uses stages, or would if it could. The caller holds the mutex.
void session::expect_stages() {
  if (std::exchange(expects_stages_, true)) return;
  if (graph_recorder_) graph_recorder_->withdraw();
  if (unstaged_) unstaged_->withdraw();
}

void session::set_config(const std::string& key, const std::string& value) {
  const std::lock_guard lock(mutex_);
  expect_stages();
  if (stage_id() != 0) {
    if (stage_recorder* stage = recording_stage())
      stage->refuse(fmt::format("it sets config {} after it has begun", in_quotes(key)));
    out_of_order("config {} is set inside stage {}, which a restore skips; set it before", in_quotes(key),
                 in_quotes(*open_stage_));
  }
  const auto [entry, is_new] = process.declared.config.try_emplace(key, value);
  if (is_new || std::exchange(entry->second, value) != value) ++process.declared.version;
}

void session::name_buffer(const std::string& name, range addresses) {
  const std::lock_guard lock(mutex_);
  expect_stages();
  if (stage_recorder* stage = recording_stage()) stage->note_name({name, addresses});
  if (std::exchange(process.declared.buffers[name], addresses) != addresses) ++process.declared.version;
}

void session::bind_event(const std::string& name, CUevent event) {
  const std::lock_guard lock(mutex_);
  expect_stages();
  if (stage_id() != 0) {
    if (stage_recorder* stage = recording_stage())
      stage->refuse(fmt::format("it binds event {} after it has begun", in_quotes(name)));
    out_of_order("event {} is bound inside stage {}, which a restore skips; bind it before", in_quotes(name),
                 in_quotes(*open_stage_));
  }
  process.declared.events[name] = event;
}

void session::set_ranks(const rank_group& ranks) {
  const std::lock_guard lock(mutex_);
  expect_stages();
  rank_group& current = process.declared.ranks;
  const bool is_same = ranks.rank == current.rank && ranks.world_size == current.world_size;
  if (!is_same && stages_begun_ != 0) out_of_order("the ranks cannot change once a stage has begun");
  if (!is_same && current.world_size != 1)
    out_of_order("this process is already rank {} of {}", current.rank, current.world_size);
  if (!is_same) process.memory.disown_live();
  current = ranks;
  rank_ = ranks.rank;
  if (restorer_) restorer_->source().set_ranks(ranks.rank, ranks.world_size);
}

bool session::begin_stage(const std::string& name, const void* caller) {
  static_cast<void>(using_cuda());
  const std::lock_guard lock(mutex_);
  expect_stages();
  if (open_stage_)
    out_of_order("stage {} cannot begin while stage {} is open: stages do not nest", in_quotes(name),
                 in_quotes(*open_stage_));
  // Exit handlers run last to first, so this one stops the builder before the driver shuts down.
  if (stages_begun_ == 0) {
    std::atexit([] {
      if (current_mode() != mode::off) get().at_exit();
    });
  }
  const std::uint32_t number = stages_begun_++;
  open_stage_ = name;
  values_ = {};
  stage_keys_.clear();
  scope_exit close([&] { open_stage_.reset(); });

  const restored_stage* restored = nullptr;
  if (recorder_) {
    recorder_->begin_stage(name, number, caller);
  } else {
    restored = restorer_->begin_stage(name, number);
  }
  is_restored_ = restored != nullptr;
  if (is_restored_) {
    for (const graph_entry& one : restored->record.graphs) stage_keys_.push_back(one.key);
    for (const value_record& one : restored->record.values) stage_keys_.push_back(one.key);
    keys_.insert(stage_keys_.begin(), stage_keys_.end());
  }
  close.dismiss();
  thread_stage_id = number + 1;
  return is_restored_;
}

void session::require_own_stage() const {
  if (!open_stage_) out_of_order("no stage is open");
  if (stage_id() == 0) out_of_order("stage {} belongs to another thread", in_quotes(*open_stage_));
}

void session::require_no_stage() const {
  if (open_stage_) out_of_order("it is for the next stage, and stage {} is open", in_quotes(*open_stage_));
}

void session::claim_key(const std::string& key) {
  if (!keys_.insert(key).second)
    throw api_failure(MEDUSA_INVALID_ARGUMENT, fmt::format("key {} has been used already", in_quotes(key)));
  stage_keys_.push_back(key);
}

void session::claim_key(const std::string& key, std::string_view bytes) {
  if (stage_recorder* stage = recording_stage(); stage != nullptr && keys_.contains(key))
    stage->put_bytes_again(key, bytes);
  claim_key(key);
}

// A program may do a restored stage's work all the same. What it puts then is not needed.
void session::put_graph(const std::string& key, CUgraph graph, std::uint64_t instantiate_flags) {
  const std::lock_guard lock(mutex_);
  require_own_stage();
  if (is_restored_) return;
  if (stage_recorder* stage = recording_stage(); stage != nullptr && keys_.contains(key))
    stage->put_graph_again(key, graph, instantiate_flags);
  claim_key(key);
  if (recorder_) recorder_->put_graph(key, graph, instantiate_flags);
}

void session::put_value(const std::string& key, std::string_view bytes) {
  const std::lock_guard lock(mutex_);
  require_own_stage();
  if (is_restored_) return;
  claim_key(key, bytes);
  values_ = chain(chain(values_, key), without_moving_pointers(bytes, process.memory.addresses()));
  if (stage_recorder* stage = recording_stage()) stage->put_value(key, bytes);
}

void session::end_stage(bool succeeded) {
  const std::lock_guard lock(mutex_);
  require_own_stage();
  thread_stage_id = 0;
  open_stage_.reset();
  if (!succeeded) {
    for (const std::string& key : stage_keys_) keys_.erase(key);
  }
  if (recorder_) {
    outcome_ = recorder_->end_stage(succeeded, values_) ? MEDUSA_OUTCOME_SAVED : MEDUSA_OUTCOME_ALWAYS_RUNS;
    return;
  }
  switch (restorer_->end_stage(succeeded, values_)) {
    case outcome::restored: outcome_ = MEDUSA_OUTCOME_RESTORED; break;
    case outcome::always_runs: outcome_ = MEDUSA_OUTCOME_ALWAYS_RUNS; break;
    case outcome::miss: outcome_ = MEDUSA_OUTCOME_MISS; break;
  }
}

medusa_mode session::start_mode() const {
  if (recorder_) return MEDUSA_MODE_RECORD;
  if (restorer_->is_checking()) return MEDUSA_MODE_CHECK;
  return restorer_->is_active() ? MEDUSA_MODE_RESTORE : MEDUSA_MODE_NORMAL;
}

const std::vector<medusa_range>& session::list_memory(medusa_memory_list which) {
  const std::lock_guard lock(mutex_);
  require_own_stage();
  listed_.clear();
  if (recorder_ && which == MEDUSA_MEMORY_USED) recorder_->repair();
  if (stage_recorder* stage = recording_stage()) {
    for (const range& one : which == MEDUSA_MEMORY_USED ? stage->memory_used() : stage->memory_allocated())
      listed_.push_back({one.address, one.size});
  }
  return listed_;
}

void session::always_run(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  require_own_stage();
  if (stage_recorder* stage = recording_stage()) stage->refuse(reason);
}

void session::put_condition(const std::string& key, std::string_view bytes) {
  const std::lock_guard lock(mutex_);
  require_own_stage();
  if (is_restored_) return;
  claim_key(key, bytes);
  if (stage_recorder* stage = recording_stage()) stage->put_condition(key, bytes);
}

const std::optional<std::string>& session::next_condition(const std::string& key) {
  const std::lock_guard lock(mutex_);
  require_no_stage();
  condition_.reset();
  if (restorer_ && restorer_->is_active()) {
    static_cast<void>(using_cuda());
    condition_ = restorer_->preview_value(stages_begun_, key);
  }
  return condition_;
}

void session::fail_condition(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  require_no_stage();
  if (restorer_) restorer_->fail_condition(reason);
}

void session::set_stage_time(std::uint64_t microseconds) {
  const std::lock_guard lock(mutex_);
  require_own_stage();
  if (stage_recorder* stage = recording_stage()) stage->set_time(microseconds);
  if (is_restored_) restorer_->set_restore_time(microseconds);
}

void session::require_time_for_answers() const {
  if (open_stage_)
    out_of_order("answers are given outside stages, and stage {} is open", in_quotes(*open_stage_));
  if (is_ready_) out_of_order("answers are given before medusa_ready");
}

bool session::begin_answers() {
  const std::lock_guard lock(mutex_);
  require_time_for_answers();
  if (evidence() == nullptr) return false;
  if (recorder_) recorder_->stop_counting_memory();
  evidence()->begin_answers();
  return true;
}

void session::put_answer(answer_given answer, std::string_view bytes) {
  const std::lock_guard lock(mutex_);
  require_time_for_answers();
  if (!answer_keys_.insert(answer.key).second)
    throw api_failure(MEDUSA_INVALID_ARGUMENT,
                      fmt::format("answer {} has been given already", in_quotes(answer.key)));
  if (evidence() != nullptr) evidence()->put_answer(std::move(answer), bytes);
}

void session::mark_weights(range addresses) {
  const std::lock_guard lock(mutex_);
  process.declared.weights.add(addresses);
}

void session::skip_replays() {
  const std::lock_guard lock(mutex_);
  require_own_stage();
  if (evidence() != nullptr) evidence()->skip_replays();
}

void session::note_cache(const std::string& variable, bool was_filled) {
  const std::lock_guard lock(mutex_);
  require_own_stage();
  if (recorder_) recorder_->note_cache(variable, was_filled);
  if (evidence() != nullptr) evidence()->note_cache();
}

void session::ready() {
  const std::lock_guard lock(mutex_);
  if (open_stage_)
    out_of_order("the program cannot be ready while stage {} is open", in_quotes(*open_stage_));
  is_ready_ = stages_begun_ != 0;
  if (recorder_) {
    recorder_->ready();
  } else {
    restorer_->ready();
  }
}

void session::at_exit() {
  try {
    if (executable_graphs* graphs = library()) graphs->stop();
    // Another thread may be waiting in a vote.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock && recorder_) recorder_->at_exit();
    if (lock && restorer_) restorer_->at_exit();
  } catch (const std::exception& failure) {
    log_line(failure.what());
  }
}

}  // namespace medusa
