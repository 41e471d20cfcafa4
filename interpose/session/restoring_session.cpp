#include "interpose/session/restoring_session.hpp"

#include "interpose/session/value_digest.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

// Returns null if no restored stage has a graph with this key.
template <typename Handle>
Handle build(executable_graphs* graphs, Handle (executable_graphs::*getter)(const std::string&),
             const std::string& key) {
  try {
    return graphs != nullptr ? (graphs->*getter)(key) : nullptr;
  } catch (const error& failure) {
    fail("graph {} cannot be built: {}", in_quotes(key), failure.what());
  }
}

}  // namespace

restoring_session::restoring_session(process_state& process, const restore_options& options)
    : active_session(process, !options.journal.empty()),
      restorer_(process, options),
      unstaged_(process, restorer_.source(), options) {}

// ---- The C API

medusa_mode restoring_session::start_mode() const {
  if (restorer_.is_checking()) return MEDUSA_MODE_CHECK;
  return restorer_.is_active() ? MEDUSA_MODE_RESTORE : MEDUSA_MODE_NORMAL;
}

void restoring_session::set_ranks(const rank_group& ranks) {
  const api_lock lock = lock_api();
  active_session::set_ranks(ranks);
  restorer_.source().set_ranks(ranks.rank, ranks.world_size);
}

std::string_view restoring_session::next_condition(const std::string& key) {
  if (restorer_.is_active()) static_cast<void>(using_cuda());
  const api_lock lock = lock_between_stages();
  condition_ = restorer_.is_active() ? restorer_.preview_value(stages_begun(), key) : std::nullopt;
  return condition_ ? std::string_view(*condition_) : active_session::next_condition(key);
}

void restoring_session::fail_condition(const std::string& reason) {
  const api_lock lock = lock_between_stages();
  restorer_.fail_condition(reason);
}

bool restoring_session::is_noise(const std::string& name) {
  const api_lock lock = lock_between_stages();
  return restorer_.is_noise(name);
}

std::optional<std::vector<std::string>> restoring_session::open_stage(const std::string& name,
                                                                      std::uint32_t number, const void*) {
  values_ = {};
  const restored_stage* restored = restorer_.begin_stage(name, number);
  is_restored_ = restored != nullptr;
  if (!is_restored_) return std::nullopt;
  std::vector<std::string> keys;
  keys.reserve(restored->record.graphs.size() + restored->record.values.size());
  for (const graph_entry& one : restored->record.graphs) keys.push_back(one.key);
  for (const value_record& one : restored->record.values) keys.push_back(one.key);
  return keys;
}

// A program may do a restored stage's work all the same. These three then ignore what it puts.
void restoring_session::put_graph(const std::string& key, CUgraph, std::uint64_t) {
  const api_lock lock = lock_in_own_stage();
  if (!is_restored_) claim_key(key);
}

void restoring_session::put_condition(const std::string& key, std::string_view) {
  const api_lock lock = lock_in_own_stage();
  if (!is_restored_) claim_key(key);
}

void restoring_session::put_value(const std::string& key, std::string_view bytes) {
  const api_lock lock = lock_in_own_stage();
  if (is_restored_) return;
  claim_key(key);
  if (restorer_.compares_values()) values_ = with_value(values_, key, bytes, process_.memory.addresses());
}

void restoring_session::set_stage_time(std::uint64_t microseconds) {
  const api_lock lock = lock_in_own_stage();
  if (is_restored_) restorer_.set_restore_time(microseconds);
}

medusa_outcome restoring_session::close_stage(bool succeeded) {
  const outcome result = restorer_.end_stage(succeeded, values_);
  if (result == outcome::restored) return MEDUSA_OUTCOME_RESTORED;
  return result == outcome::always_runs ? MEDUSA_OUTCOME_ALWAYS_RUNS : MEDUSA_OUTCOME_MISS;
}

CUgraphExec restoring_session::get_graph(const std::string& key) {
  CUgraphExec exec = build(restorer_.graphs(), &executable_graphs::graph, key);
  return exec != nullptr ? exec : active_session::get_graph(key);
}

void restoring_session::launch_graph(const std::string& key, CUstream stream) {
  executable_graphs* graphs = restorer_.graphs();
  if (graphs == nullptr || !graphs->launch(key, stream)) active_session::launch_graph(key, stream);
}

CUgraph restoring_session::copy_graph(const std::string& key) {
  CUgraph copy = build(restorer_.graphs(), &executable_graphs::copy, key);
  return copy != nullptr ? copy : active_session::copy_graph(key);
}

std::string_view restoring_session::get_value(const std::string& key) {
  executable_graphs* graphs = restorer_.graphs();
  const std::optional<std::string_view> value = graphs != nullptr ? graphs->value(key) : std::nullopt;
  return value ? *value : active_session::get_value(key);
}

void restoring_session::ready() {
  const api_lock lock = lock_api();
  active_session::ready();
  restorer_.ready();
}

// Another thread may hold the API lock while it waits in a vote, so this does not wait for the lock. The
// report comes first, since the builder may never stop if a signal handler has interrupted the driver.
void restoring_session::at_exit() {
  if (const api_lock lock(process_.declared.mutex, std::try_to_lock); lock) restorer_.at_exit();
  if (executable_graphs* graphs = restorer_.graphs()) graphs->stop();
}

// The engine's graphs are not those of a program with no Medusa calls, whose report would replace this one.
void restoring_session::decline(std::optional<cause_report> cause) {
  const api_lock lock = lock_api();
  unstaged_.withdraw();
  if (cause) restorer_.report_declined(std::move(*cause));
}

std::string restoring_session::tally() {
  const api_lock lock = lock_api();
  return restorer_.tally();
}

// ---- The hooks

bool restoring_session::prepare_memory() {
  restorer_.source().prepare();
  unstaged_.prepare();
  return process_.memory.is_serving();
}

// The memory that is reserved for unbuilt graphs can be a little more than they will take.
CUresult restoring_session::with_room(const driver_call& call) {
  executable_graphs* graphs = restorer_.graphs();
  if (graphs == nullptr) return unstaged_.with_room(call);
  const CUresult status = call();
  if (status != CUDA_ERROR_OUT_OF_MEMORY) return status;
  graphs->build_queued();
  return call();
}

// In a normal start, the graphs of a stage would have their memory by now, so the answer leaves out what the
// unbuilt ones will take. Graphs that were prepared early would not exist yet, so it adds back what they
// hold.
CUresult restoring_session::query_free_memory(std::size_t* free, const std::size_t* total,
                                              const driver_call& call) {
  const executable_graphs* graphs = restorer_.graphs();
  const std::uint64_t taken_early = unstaged_.held_bytes();
  CUresult status = CUDA_SUCCESS;
  const auto query = [&]() -> std::uint64_t {
    status = call();
    return status == CUDA_SUCCESS && free != nullptr ? *free : 0;
  };
  const std::uint64_t once_built =
      graphs != nullptr ? graphs->reserve().free_once_built(current_context(), query) : query();
  if (status != CUDA_SUCCESS || free == nullptr) return status;
  *free = once_built + taken_early;
  if (total != nullptr) *free = std::min(*free, *total);
  unstaged_.note_free_memory_query();
  return status;
}

void restoring_session::note_mapped(CUmemGenericAllocationHandle, range) { unstaged_.note_progress(); }

void restoring_session::note_unmapped(range, const std::vector<mapping>&) { unstaged_.note_unmapped(); }

void restoring_session::note_limit_set(const call_site&, CUlimit limit, std::size_t value) {
  unstaged_.note_limit(limit, value);
}

void restoring_session::end_context(CUcontext context, std::uint32_t device,
                                    const std::function<bool()>& end) {
  executable_graphs* graphs = restorer_.graphs();
  if (graphs == nullptr) return unstaged_.end_context(context, end);
  graphs->while_idle([&] { return end() ? std::optional(device) : std::nullopt; });
}

void restoring_session::note_event_destroying(CUevent event) {
  if (executable_graphs* graphs = restorer_.graphs()) graphs->withdraw_users_of(event);
}

CUresult restoring_session::instantiate(const instantiation& wanted, const driver_call& as_usual) {
  return restorer_.graphs() != nullptr ? with_room(as_usual) : unstaged_.instantiate(wanted, as_usual);
}

CUresult restoring_session::with_exec_node(CUgraphExec exec, CUgraphNode node,
                                           const std::function<CUresult(CUgraphNode)>& call) {
  return unstaged_.handed().with_node(exec, node, call);
}

CUresult restoring_session::destroy_exec(CUgraphExec exec, const driver_call& call) {
  return unstaged_.handed().destroying(exec, call);
}

bool restoring_session::release_module(void* module) {
  bool may_unload = false;
  unstaged_.unload_module(module, [&] { may_unload = process_.modules.release(module); });
  return may_unload;
}

void restoring_session::note_cluster_size_changing() {
  if (executable_graphs* graphs = restorer_.graphs()) graphs->build_queued();
}

void restoring_session::note_cache_config_set(const void* owner, CUdevice ordinal, CUfunc_cache config) {
  unstaged_.note_cache_config(owner, ordinal, config);
}

void restoring_session::note_communicator_destroying(ncclComm_t communicator) {
  if (executable_graphs* graphs = restorer_.graphs()) graphs->destroy_graphs_of(communicator);
}

}  // namespace medusa
