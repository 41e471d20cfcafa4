// The session of a start under `medusa run`, and of a checking start of `medusa capture`.
//
// It passes stages to a `restorer`. For a program with no Medusa calls, an `unstaged_start` prepares the
// graphs instead. At most one of the two has work to do, depending on the archive.
#pragma once

#include "interpose/session/active_session.hpp"
#include "restore/restorer.hpp"
#include "restore/unstaged/unstaged_start.hpp"

namespace medusa {

class restoring_session final : public active_session {
 public:
  restoring_session(process_state& process, const restore_options& options);

  [[nodiscard]] medusa_mode start_mode() const override;
  void set_ranks(const rank_group& ranks) override;
  [[nodiscard]] std::string_view next_condition(const std::string& key) override;
  void fail_condition(const std::string& reason) override;
  [[nodiscard]] bool is_noise(const std::string& name) override;
  void put_graph(const std::string& key, CUgraph graph, std::uint64_t instantiate_flags) override;
  void put_value(const std::string& key, std::string_view bytes) override;
  void put_condition(const std::string& key, std::string_view bytes) override;
  void set_stage_time(std::uint64_t microseconds) override;
  [[nodiscard]] CUgraphExec get_graph(const std::string& key) override;
  void launch_graph(const std::string& key, CUstream stream) override;
  [[nodiscard]] CUgraph copy_graph(const std::string& key) override;
  [[nodiscard]] std::string_view get_value(const std::string& key) override;
  void ready() override;
  void at_exit() override;

  // For the Python package. `cause` is nothing if another process has reported it.
  void decline(std::optional<cause_report> cause);
  [[nodiscard]] std::string tally();

  [[nodiscard]] bool is_tracking() const override { return restorer_.is_active() && !unstaged_.is_over(); }

  [[nodiscard]] bool prepare_memory() override;
  void note_allocated() override { unstaged_.note_progress(); }
  CUresult with_room(const driver_call& call) override;
  CUresult query_free_memory(std::size_t* free, const std::size_t* total, const driver_call& call) override;
  void note_mapped(CUmemGenericAllocationHandle handle, range addresses) override;
  void note_unmapped(range addresses, const std::vector<mapping>& removed) override;

  void note_limit_set(const call_site& site, CUlimit limit, std::size_t value) override;
  void end_context(CUcontext context, std::uint32_t device, const std::function<bool()>& end) override;
  void note_event_destroying(CUevent event) override;

  CUresult instantiate(const instantiation& wanted, const driver_call& as_usual) override;
  CUresult with_exec_node(CUgraphExec exec, CUgraphNode node,
                          const std::function<CUresult(CUgraphNode)>& call) override;
  CUresult destroy_exec(CUgraphExec exec, const driver_call& call) override;
  void note_graph_cloned(CUgraph clone) override { unstaged_.handed().note_clone(clone); }
  void note_user_object_retained(CUgraph graph) override { unstaged_.handed().note_user_object(graph); }
  void note_graph_destroying(CUgraph graph) override { unstaged_.handed().forget(graph); }
  void note_node_destroying(CUgraphNode node) override { unstaged_.handed().forget(node); }

  CUresult load_module(const driver_call& load) override {
    return restorer_.graphs() != nullptr ? with_room(load) : unstaged_.load_module(load);
  }
  void note_module_adopted(void* module) override { unstaged_.note_adopted(module); }
  [[nodiscard]] bool release_module(void* module) override;
  void note_cluster_size_changing() override;
  void note_cache_config_set(const void* owner, CUdevice ordinal, CUfunc_cache config) override;

  void note_communicator_destroying(ncclComm_t communicator) override;

 private:
  void leave_graphs_to_stages() override { unstaged_.withdraw(); }
  [[nodiscard]] std::optional<std::vector<std::string>> open_stage(const std::string& name,
                                                                   std::uint32_t number,
                                                                   const void* caller) override;
  [[nodiscard]] medusa_outcome close_stage(bool succeeded) override;
  [[nodiscard]] witness* evidence() override { return restorer_.evidence(); }

  restorer restorer_;
  unstaged_start unstaged_;

  // The API lock guards these.
  bool is_restored_ = false;              // the open stage
  digest values_;                         // of the open stage
  std::optional<std::string> condition_;  // the last result of `next_condition`, which the program may read
};

}  // namespace medusa
