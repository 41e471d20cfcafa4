#include "interpose/session/recording_session.hpp"

#include "interpose/session/value_digest.hpp"
#include "support/text.hpp"

namespace medusa {

recording_session::recording_session(process_state& process, const std::string& journal_folder)
    : active_session(process, true),
      recorder_(process, journal_folder),
      graph_recorder_(process, recorder_, journal_folder) {}

void recording_session::name_buffer(const std::string& name, range addresses) {
  const api_lock lock = lock_api();
  active_session::name_buffer(name, addresses);
  if (stage_recorder* stage = own_stage()) stage->note_name({name, addresses});
}

std::optional<std::vector<std::string>> recording_session::open_stage(const std::string& name,
                                                                      std::uint32_t number,
                                                                      const void* caller) {
  values_ = {};
  updated_execs_.clear();
  recorder_.begin_stage(name, number, caller);
  return std::nullopt;
}

medusa_outcome recording_session::close_stage(bool succeeded) {
  if (stage_recorder* stage = recorder_.open_stage(); stage != nullptr && !updated_execs_.empty()) {
    stage->must_run(fmt::format(
        "it updates an executable graph with {}, and a restore would give the graph as it was put",
        updated_execs_.front().second));
  }
  return recorder_.end_stage(succeeded, values_) ? MEDUSA_OUTCOME_SAVED : MEDUSA_OUTCOME_ALWAYS_RUNS;
}

void recording_session::refuse_stage(const std::string& reason) {
  if (stage_recorder* stage = own_stage()) stage->refuse(reason);
  recorder_.note_refusal(reason);
}

std::string_view recording_session::next_condition(const std::string& key) {
  static_cast<void>(using_cuda());
  const api_lock lock = lock_between_stages();
  condition_ = recorder_.condition(stages_begun(), key);
  return condition_ ? std::string_view(*condition_) : active_session::next_condition(key);
}

bool recording_session::is_noise(const std::string& name) {
  const api_lock lock = lock_between_stages();
  return recorder_.is_noise(name);
}

// A put with a key that is taken fails. The stage hears of it first, since the program may ignore the status.
void recording_session::put_graph(const std::string& key, CUgraph graph, std::uint64_t instantiate_flags) {
  const api_lock lock = lock_in_own_stage();
  if (stage_recorder* stage = own_stage(); stage != nullptr && is_key_taken(key))
    stage->put_graph_again(key, graph, instantiate_flags);
  claim_key(key);
  recorder_.put_graph(key, graph, instantiate_flags);
}

void recording_session::claim_key_for_bytes(const std::string& key, std::string_view bytes) {
  if (stage_recorder* stage = own_stage(); stage != nullptr && is_key_taken(key))
    stage->put_bytes_again(key, bytes);
  claim_key(key);
}

void recording_session::put_value(const std::string& key, std::string_view bytes) {
  const api_lock lock = lock_in_own_stage();
  claim_key_for_bytes(key, bytes);
  values_ = with_value(values_, key, bytes, process_.memory.addresses());
  if (stage_recorder* stage = own_stage()) stage->put_value(key, bytes);
}

void recording_session::put_condition(const std::string& key, std::string_view bytes) {
  const api_lock lock = lock_in_own_stage();
  claim_key_for_bytes(key, bytes);
  if (stage_recorder* stage = own_stage()) stage->put_condition(key, bytes);
}

void recording_session::set_stage_time(std::uint64_t microseconds) {
  const api_lock lock = lock_in_own_stage();
  if (stage_recorder* stage = own_stage()) stage->set_time(microseconds);
}

std::span<const medusa_range> recording_session::list_memory(medusa_memory_list which) {
  const api_lock lock = lock_in_own_stage();
  listed_.clear();
  if (which == MEDUSA_MEMORY_USED) recorder_.repair();
  if (stage_recorder* stage = own_stage()) {
    for (const range& one : which == MEDUSA_MEMORY_USED ? stage->memory_used() : stage->memory_allocated())
      listed_.push_back({one.address, one.size});
  }
  return listed_;
}

void recording_session::note_cache(const std::string& variable, bool was_filled) {
  const api_lock lock = lock_in_own_stage();
  recorder_.note_cache(variable, was_filled);
  active_session::note_cache(variable, was_filled);
}

bool recording_session::begin_answers() {
  const api_lock lock = lock_for_answers();
  if (evidence() != nullptr) recorder_.stop_counting_memory();
  return active_session::begin_answers();
}

void recording_session::ready() {
  const api_lock lock = lock_api();
  active_session::ready();
  recorder_.ready();
}

// Another thread may hold the API lock while it waits in a vote, so this does not wait for the lock.
void recording_session::at_exit() {
  if (const api_lock lock(process_.declared.mutex, std::try_to_lock); lock) recorder_.at_exit();
}

}  // namespace medusa
