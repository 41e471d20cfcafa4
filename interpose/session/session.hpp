// The one interface through which the C API and the hooks reach the rest of Medusa.
//
// They tell the session what the program does, and the session decides what that means. Each process has one:
//
//   recording_session   records stages or graphs, for `medusa capture`
//   restoring_session   restores them, for `medusa run` and for the checking starts of `medusa capture`
//   off                 stands in when Medusa is turned off
//
// The methods as defined for this class, in off_session.cpp, are the "off" behaviour. They note nothing, and
// make each driver call just as the program asked. The other sessions override what matters to them.
#pragma once

#include <medusa/medusa.h>

#include <span>

#include "interpose/session/original.hpp"
#include "runtime/graphs/instantiation.hpp"
#include "runtime/memory/transfer.hpp"
#include "runtime/process.hpp"

namespace medusa {

struct answer_given;

// Makes a call of the C API return this status, with this message for medusa_last_error.
class api_failure : public error {
 public:
  api_failure(medusa_status status, const std::string& message) : error(message), status_(status) {}
  [[nodiscard]] medusa_status status() const { return status_; }

 private:
  medusa_status status_;
};

// What a driver call has done that a restore of the calling stage would not do again.
enum class side_effect {
  unrepeatable,   // Medusa cannot save it, so the stage is not saved
  lasting,        // it outlives the stage, so the stage has to run in every start
  communicator,   // it has created an NCCL communicator
  opaque_handle,  // it has made a handle that looks like any number in a kernel's arguments
};

class session {
 public:
  // The session is made at first use and never destroyed, so the library does nothing at load or unload.
  [[nodiscard]] static session& get();
  // The same, for a caller that is about to use CUDA. It looks up the driver's functions, so call it before
  // taking any lock. A fork after this turns Medusa off in the child, which cannot use CUDA either.
  [[nodiscard]] static session& using_cuda();

  session(const session&) = delete;
  session& operator=(const session&) = delete;

  // ==== The C API. include/medusa/medusa.h documents each call. They throw `api_failure`.

  // Without the library, a program's Medusa calls accept any argument. So they do when Medusa is off.
  [[nodiscard]] virtual bool rejects_bad_arguments() const;
  [[nodiscard]] virtual medusa_mode start_mode() const;

  // ---- What the program declares
  virtual void set_config(const std::string& key, const std::string& value);
  virtual void name_buffer(const std::string& name, range addresses);
  virtual void bind_event(const std::string& name, CUevent event);
  virtual void set_ranks(const rank_group& ranks);
  virtual void mark_scratch(range addresses);
  virtual void unmark_scratch(range addresses);
  virtual void mark_weights(range addresses);

  // ---- Before a stage
  [[nodiscard]] virtual std::string_view next_condition(const std::string& key);
  virtual void fail_condition(const std::string& reason);
  [[nodiscard]] virtual bool is_noise(const std::string& name);

  // ---- A stage. `begin_stage` returns whether it was restored, and `caller` is the code that begins it.
  [[nodiscard]] virtual bool begin_stage(const std::string& name, const void* caller);
  virtual void put_graph(const std::string& key, CUgraph graph, std::uint64_t instantiate_flags);
  virtual void put_value(const std::string& key, std::string_view bytes);
  virtual void put_condition(const std::string& key, std::string_view bytes);
  virtual void always_run(const std::string& reason);
  virtual void set_stage_time(std::uint64_t microseconds);
  [[nodiscard]] virtual std::span<const medusa_range> list_memory(medusa_memory_list which);
  virtual void skip_replays();
  virtual void note_cache(const std::string& variable, bool was_filled);
  virtual void end_stage(bool succeeded);
  [[nodiscard]] virtual medusa_outcome last_outcome() const;

  // ---- What restored stages hold
  [[nodiscard]] virtual CUgraphExec get_graph(const std::string& key);
  virtual void launch_graph(const std::string& key, CUstream stream);
  [[nodiscard]] virtual CUgraph copy_graph(const std::string& key);
  [[nodiscard]] virtual std::string_view get_value(const std::string& key);

  // ---- The end of the start. `begin_answers` returns whether answers are wanted.
  [[nodiscard]] virtual bool begin_answers();
  virtual void put_answer(const answer_given& answer, std::string_view bytes);
  virtual void ready();
  // Runs on Medusa's exit thread: see support/exit.hpp.
  virtual void at_exit();

  // ==== The hooks. Any thread may call these at any time.
  //
  // `note_x_ed` reports a driver call that has succeeded, and `note_x_ing` one that is about to be made. A
  // method that takes the program's call makes that call itself, because it has to act before and after.

  [[nodiscard]] virtual std::uint32_t rank() const;
  // Whether a stage or a prepared graph may still need what the program allocates, loads and builds now.
  [[nodiscard]] virtual bool is_tracking() const;
  virtual void note_side_effect(const call_site& site, side_effect effect);

  // ---- Memory in the fixed range
  // Call it with a GPU known. Returns whether new allocations come from the fixed range.
  [[nodiscard]] virtual bool prepare_memory();
  virtual void note_allocated();
  // `stream` is null unless the memory is freed in stream order.
  virtual void note_freeing(const allocation& freed, CUstream stream);
  virtual void note_peer_buffer_opened(std::uint64_t address);
  // Serves cuMemAllocAsync under stream capture, from `allocate` or from memory that the graph has freed.
  // Returns 0 if the driver should serve it.
  [[nodiscard]] virtual std::uint64_t allocate_for_graph(CUstream stream, std::uint64_t size,
                                                         const std::function<std::uint64_t()>& allocate);
  virtual void note_freed_in_graph(std::uint64_t stream_capture_id, CUstream stream, const allocation& freed);

  // ---- Memory that the driver places
  // Makes a call that takes device memory. If there is none left, Medusa releases its own and calls again.
  virtual CUresult with_room(const driver_call& call);
  // Makes the call of cuMemGetInfo that fills these in, and corrects its answer to that of a normal start.
  virtual CUresult query_free_memory(std::size_t* free, const std::size_t* total, const driver_call& call);
  // `stream` is null unless the memory was allocated in stream order.
  virtual void note_obtained(const call_site& site, driver_memory_kind kind, range addresses,
                             CUstream stream);
  virtual void note_imported(const call_site& site, std::uint64_t address);
  // Makes a call that frees the allocations that start within these addresses.
  virtual CUresult give_back(const call_site& site, range addresses, const driver_call& call);

  // ---- The program's own virtual memory
  virtual void note_memory_created(CUmemGenericAllocationHandle handle, std::uint64_t size,
                                   const CUmemAllocationProp& properties);
  virtual void note_memory_exporting(CUmemGenericAllocationHandle handle);
  virtual void note_memory_releasing(CUmemGenericAllocationHandle handle);
  virtual void note_mapped(CUmemGenericAllocationHandle handle, range addresses);
  virtual void note_unmapped(range addresses, const std::vector<mapping>& removed);
  virtual void note_access_changed(range addresses);

  // ---- Copies and fills. `stream` is null for a call that takes none, and so cannot have been captured.
  virtual void note_transferred(const call_site& site, const transfer& work, CUstream stream);

  // ---- Contexts, stream captures and events
  virtual void note_context_made_current();
  virtual void note_limit_set(const call_site& site, CUlimit limit, std::size_t value);
  // Runs `end`, which may destroy the context of this GPU, and which returns whether it did.
  virtual void end_context(CUcontext context, std::uint32_t device, const std::function<bool()>& end);
  virtual void note_stream_capture_failed();
  virtual void note_event_created(CUevent event, unsigned flags);
  // The event has happened, or `stream`, unless that is null, is going to wait for it.
  virtual void note_event_awaited(const call_site& site, CUevent event, CUstream stream);
  virtual void note_event_destroying(CUevent event);

  // ---- Graphs
  // Gives the program an executable graph: a prepared one, or else the one that `as_usual` makes.
  virtual CUresult instantiate(const instantiation& wanted, const driver_call& as_usual);
  // Makes a call that names a node of an executable graph, with the node that the driver knows it by.
  virtual CUresult with_exec_node(CUgraphExec exec, CUgraphNode node,
                                  const std::function<CUresult(CUgraphNode)>& call);
  virtual void note_exec_updated(const call_site& site, CUgraphExec exec);
  virtual CUresult destroy_exec(CUgraphExec exec, const driver_call& call);
  virtual void note_graph_editing();
  virtual void note_graph_cloned(CUgraph clone);
  virtual void note_user_object_retained(CUgraph graph);
  virtual void note_graph_destroying(CUgraph graph);
  virtual void note_node_destroying(CUgraphNode node);

  // ---- Code. Each `module` is a CUmodule or a CUlibrary.
  // Runs `load`, which gives the program a module, while Medusa loads none in the background.
  virtual CUresult load_module(const driver_call& load);
  // The program has got a module that Medusa had loaded from the archive.
  virtual void note_module_adopted(void* module);
  virtual void note_module_loaded(void* module, const load_request& request);
  // The program unloads a module. Returns false if it has to stay loaded, because restored graphs use it.
  [[nodiscard]] virtual bool release_module(void* module);
  virtual void note_global_found(void* module, const global_variable& variable);
  // The program is about to change the cluster size that a kernel requires. Its own graphs keep the size that
  // they were built with, so restored graphs have to be built first.
  virtual void note_cluster_size_changing();
  // A cache configuration counts as an attribute too, and `preference` then holds it.
  virtual void note_function_attribute_set(const call_site& site, CUfunction function,
                                           std::optional<CUfunc_cache> preference);
  virtual void note_kernel_attribute_set(const call_site& site, CUkernel kernel, CUdevice ordinal,
                                         std::optional<CUfunc_cache> preference);
  // `owner` is a function, a kernel or a context. `ordinal` matters only for a kernel.
  virtual void note_cache_config_set(const void* owner, CUdevice ordinal, CUfunc_cache config);

  // ---- NCCL
  virtual void note_group_starting(const call_site& site);
  virtual ncclResult_t end_group(const call_site& site, const nccl_call& call);
  virtual ncclResult_t run_collective(const call_site& site, const live_collective& described,
                                      CUstream stream, const nccl_call& call);
  virtual void note_communicator_destroying(ncclComm_t communicator);

 protected:
  constexpr session() = default;
  ~session() = default;
};

// What Medusa knows of this process. Like the session, it is made at first use and never destroyed.
[[nodiscard]] process_state& this_process();

// 1 + the number of the stage that the calling thread has open, or 0 if it has none.
[[nodiscard]] std::uint32_t current_stage_id();

}  // namespace medusa
