// The session of a start that `medusa capture` records.
//
// It passes stages to a `recorder`. Until the program shows that it uses stages, it also passes each graph
// that the program instantiates to a `graph_recorder`. recording_session.cpp has the C API's side, and
// recording_session_hooks.cpp that of the hooks.
#pragma once

#include "capture/graph_recorder.hpp"
#include "interpose/session/active_session.hpp"

namespace medusa {

class recording_session final : public active_session {
 public:
  recording_session(process_state& process, const std::string& journal_folder);

  [[nodiscard]] medusa_mode start_mode() const override { return MEDUSA_MODE_RECORD; }
  void name_buffer(const std::string& name, range addresses) override;
  [[nodiscard]] std::string_view next_condition(const std::string& key) override;
  [[nodiscard]] bool is_noise(const std::string& name) override;
  void put_graph(const std::string& key, CUgraph graph, std::uint64_t instantiate_flags) override;
  void put_value(const std::string& key, std::string_view bytes) override;
  void put_condition(const std::string& key, std::string_view bytes) override;
  void set_stage_time(std::uint64_t microseconds) override;
  [[nodiscard]] std::span<const medusa_range> list_memory(medusa_memory_list which) override;
  void note_cache(const std::string& variable, bool was_filled) override;
  [[nodiscard]] bool begin_answers() override;
  void ready() override;
  void at_exit() override;

  [[nodiscard]] bool is_tracking() const override { return true; }
  void note_side_effect(const call_site& site, side_effect effect) override;

  [[nodiscard]] bool prepare_memory() override;
  void note_allocated() override { recorder_.note_progress(); }
  void note_freeing(const allocation& freed, CUstream stream) override;
  void note_peer_buffer_opened(std::uint64_t address) override;
  [[nodiscard]] std::uint64_t allocate_for_graph(CUstream stream, std::uint64_t size,
                                                 const std::function<std::uint64_t()>& allocate) override;
  void note_freed_in_graph(std::uint64_t stream_capture_id, CUstream stream,
                           const allocation& freed) override;

  CUresult query_free_memory(std::size_t* free, const std::size_t* total, const driver_call& call) override;
  void note_obtained(const call_site& site, driver_memory_kind kind, range addresses,
                     CUstream stream) override;
  CUresult give_back(const call_site& site, range addresses, const driver_call& call) override;

  void note_memory_created(CUmemGenericAllocationHandle handle, std::uint64_t size,
                           const CUmemAllocationProp& properties) override;
  void note_memory_exporting(CUmemGenericAllocationHandle handle) override;
  void note_memory_releasing(CUmemGenericAllocationHandle handle) override;
  void note_mapped(CUmemGenericAllocationHandle handle, range addresses) override;
  void note_unmapped(range addresses, const std::vector<mapping>& removed) override;
  void note_access_changed(range addresses) override;

  void note_transferred(const call_site& site, const transfer& work, CUstream stream) override;

  void note_context_made_current() override { recorder_.threads().note_context(); }
  void note_limit_set(const call_site& site, CUlimit limit, std::size_t value) override;
  void end_context(CUcontext context, std::uint32_t device, const std::function<bool()>& end) override;
  void note_stream_capture_failed() override;
  void note_event_created(CUevent event, unsigned flags) override;
  void note_event_awaited(const call_site& site, CUevent event, CUstream stream) override;

  CUresult instantiate(const instantiation& wanted, const driver_call& as_usual) override;
  void note_exec_updated(const call_site& site, CUgraphExec exec) override;
  CUresult destroy_exec(CUgraphExec exec, const driver_call& call) override;
  void note_graph_editing() override;
  void note_graph_destroying(CUgraph graph) override;
  void note_node_destroying(CUgraphNode /*node*/) override { note_graph_editing(); }

  void note_module_loaded(void* module, const load_request& request) override;
  [[nodiscard]] bool release_module(void* module) override;
  void note_global_found(void* module, const global_variable& variable) override;

  void note_group_starting(const call_site& site) override;
  ncclResult_t end_group(const call_site& site, const nccl_call& call) override;
  ncclResult_t run_collective(const call_site& site, const live_collective& described, CUstream stream,
                              const nccl_call& call) override;

 private:
  void leave_graphs_to_stages() override { graph_recorder_.withdraw(); }
  [[nodiscard]] std::optional<std::vector<std::string>> open_stage(const std::string& name,
                                                                   std::uint32_t number,
                                                                   const void* caller) override;
  [[nodiscard]] medusa_outcome close_stage(bool succeeded) override;
  [[nodiscard]] witness* evidence() override { return recorder_.evidence(); }
  void refuse_stage(const std::string& reason) override;
  void note_configured(const call_site& site, CUfunction function, CUkernel kernel, CUcontext context,
                       std::optional<CUfunc_cache> preference) override;

  // The stage that the calling thread has open. Null if it has none, or if recording has failed.
  [[nodiscard]] stage_recorder* own_stage() {
    return current_stage_id() != 0 ? recorder_.open_stage() : nullptr;
  }
  // The same, but also null if NCCL made the call, since a restore issues NCCL's calls again.
  [[nodiscard]] stage_recorder* stage_of(const call_site& site);
  void claim_key_for_bytes(const std::string& key, std::string_view bytes);
  void refuse_changes_to(const std::vector<mapping>& changed, const char* change);

  recorder recorder_;
  std::optional<std::string> condition_;  // the last result of `next_condition`, which the program may read
  graph_recorder graph_recorder_;
  // The executable graphs that the open stage has updated and not destroyed, each with the name of the call.
  // Only that stage's thread uses it.
  std::vector<std::pair<CUgraphExec, std::string>> updated_execs_;

  // The API lock guards these.
  digest values_;                     // of the open stage
  std::vector<medusa_range> listed_;  // the last result of `list_memory`, which the program may still read
};

}  // namespace medusa
