// What a session does unless it overrides it. This is also all that Medusa does when it is turned off.

#include "interpose/session/session.hpp"

namespace medusa {
namespace {

[[noreturn]] void nothing_is_restored() { throw api_failure(MEDUSA_NOT_FOUND, "Medusa is turned off"); }

}  // namespace

bool session::rejects_bad_arguments() const { return false; }
medusa_mode session::start_mode() const { return MEDUSA_MODE_NORMAL; }

void session::set_config(const std::string&, const std::string&) {}
void session::name_buffer(const std::string&, range) {}
void session::bind_event(const std::string&, CUevent) {}
void session::set_ranks(const rank_group&) {}
void session::mark_scratch(range) {}
void session::unmark_scratch(range) {}
void session::mark_weights(range) {}

std::string_view session::next_condition(const std::string&) { nothing_is_restored(); }
void session::fail_condition(const std::string&) {}
bool session::is_noise(const std::string&) { return false; }

bool session::begin_stage(const std::string&, const void*) { return false; }
void session::put_graph(const std::string&, CUgraph, std::uint64_t) {}
void session::put_value(const std::string&, std::string_view) {}
void session::put_condition(const std::string&, std::string_view) {}
void session::always_run(const std::string&) {}
void session::set_stage_time(std::uint64_t) {}
std::span<const medusa_range> session::list_memory(medusa_memory_list) { return {}; }
void session::skip_replays() {}
void session::note_cache(const std::string&, bool) {}
void session::end_stage(bool) {}
medusa_outcome session::last_outcome() const { return MEDUSA_OUTCOME_NONE; }

CUgraphExec session::get_graph(const std::string&) { nothing_is_restored(); }
void session::launch_graph(const std::string&, CUstream) { nothing_is_restored(); }
CUgraph session::copy_graph(const std::string&) { nothing_is_restored(); }
std::string_view session::get_value(const std::string&) { nothing_is_restored(); }

bool session::begin_answers() { return false; }
void session::put_answer(const answer_given&, std::string_view) {}
void session::ready() {}
void session::at_exit() {}

std::uint32_t session::rank() const { return 0; }
bool session::is_tracking() const { return false; }
void session::note_side_effect(const call_site&, side_effect) {}

bool session::prepare_memory() { return false; }
void session::note_allocated() {}
void session::note_freeing(const allocation&, CUstream) {}
void session::note_peer_buffer_opened(std::uint64_t) {}
std::uint64_t session::allocate_for_graph(CUstream, std::uint64_t, const std::function<std::uint64_t()>&) {
  return 0;
}
void session::note_freed_in_graph(std::uint64_t, CUstream, const allocation&) {}

CUresult session::with_room(const driver_call& call) { return call(); }
CUresult session::query_free_memory(std::size_t*, const std::size_t*, const driver_call& call) {
  return call();
}
void session::note_obtained(const call_site&, driver_memory_kind, range, CUstream) {}
void session::note_imported(const call_site&, std::uint64_t) {}
CUresult session::give_back(const call_site&, range, const driver_call& call) { return call(); }

void session::note_memory_created(CUmemGenericAllocationHandle, std::uint64_t, const CUmemAllocationProp&) {}
void session::note_memory_exporting(CUmemGenericAllocationHandle) {}
void session::note_memory_releasing(CUmemGenericAllocationHandle) {}
void session::note_mapped(CUmemGenericAllocationHandle, range) {}
void session::note_unmapped(range, const std::vector<mapping>&) {}
void session::note_access_changed(range) {}

void session::note_transferred(const call_site&, const transfer&, CUstream) {}

void session::note_context_made_current() {}
void session::note_limit_set(const call_site&, CUlimit, std::size_t) {}
void session::end_context(CUcontext, std::uint32_t, const std::function<bool()>& end) { end(); }
void session::note_stream_capture_failed() {}
void session::note_event_created(CUevent, unsigned) {}
void session::note_event_awaited(const call_site&, CUevent, CUstream) {}
void session::note_event_destroying(CUevent) {}

CUresult session::instantiate(const instantiation&, const driver_call& as_usual) { return as_usual(); }
CUresult session::with_exec_node(CUgraphExec, CUgraphNode node,
                                 const std::function<CUresult(CUgraphNode)>& call) {
  return call(node);
}
void session::note_exec_updated(const call_site&, CUgraphExec) {}
CUresult session::destroy_exec(CUgraphExec, const driver_call& call) { return call(); }
void session::note_graph_editing() {}
void session::note_graph_cloned(CUgraph) {}
void session::note_user_object_retained(CUgraph) {}
void session::note_graph_destroying(CUgraph) {}
void session::note_node_destroying(CUgraphNode) {}

CUresult session::load_module(const driver_call& load) { return load(); }
void session::note_module_adopted(void*) {}
void session::note_module_loaded(void*, const load_request&) {}
bool session::release_module(void*) { return true; }
void session::note_global_found(void*, const global_variable&) {}
void session::note_cluster_size_changing() {}
void session::note_function_attribute_set(const call_site&, CUfunction, std::optional<CUfunc_cache>) {}
void session::note_kernel_attribute_set(const call_site&, CUkernel, CUdevice, std::optional<CUfunc_cache>) {}
void session::note_cache_config_set(const void*, CUdevice, CUfunc_cache) {}

void session::note_group_starting(const call_site&) {}
ncclResult_t session::end_group(const call_site&, const nccl_call& call) { return call(); }
ncclResult_t session::run_collective(const call_site&, const live_collective&, CUstream,
                                     const nccl_call& call) {
  return call();
}
void session::note_communicator_destroying(ncclComm_t) {}

}  // namespace medusa
