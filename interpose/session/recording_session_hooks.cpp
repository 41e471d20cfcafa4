// What each driver and NCCL call of the program means for a recording.

#include <algorithm>

#include "interpose/session/recording_session.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

written_box box_of(const transfer& work) {
  const transfer_side from = work.from.type == CU_MEMORYTYPE_ARRAY ? transfer_side{} : work.from;
  return {work.to.first_byte(),  work.width,        work.height, work.to.pitch,     work.depth,
          work.to.slice_pitch(), from.first_byte(), from.pitch,  from.slice_pitch()};
}

// A box with very many rows counts as all that lies between its first byte and its last.
void note_write_outside_stage(other_threads& threads, const written_box& box) {
  constexpr std::uint64_t most_rows = 4096;
  if (box.width == 0 || box.height == 0 || box.depth == 0) return;
  const auto row = [&](std::uint64_t y, std::uint64_t z) {
    return box.address + z * box.slice_pitch + y * box.pitch;
  };
  if (box.height * box.depth > most_rows)
    return threads.note_write({box.address, row(box.height - 1, box.depth - 1) + box.width - box.address});
  for (std::uint64_t z = 0; z < box.depth; ++z) {
    for (std::uint64_t y = 0; y < box.height; ++y) threads.note_write({row(y, z), box.width});
  }
}

// A restored start would still have the module, and would take its old globals for those of a fresh copy.
void note_unloading(stage_recorder& stage, const module_table& modules, void* handle) {
  const module_pointer module = modules.by_handle(handle);
  if (!module || module->stage_id == current_stage_id()) return;
  try {
    if (!modules.has_globals(*module)) return;
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): an image that cannot be read may have globals
  }
  stage.must_run(fmt::format("it unloads a module from {} that has globals, and that it did not load",
                             in_quotes(module->origin)));
}

// A non-blocking communicator adds its graph nodes later, on another thread, where Medusa cannot see them.
ncclResult_t leave_group(const call_site& site, stage_recorder& stage, ncclResult_t status) {
  stage.attempt([&] {
    if (stage.collectives().leave_group() && status != ncclSuccess)
      fail<unsaveable>("{} did not finish under capture", site.name);
  });
  return status;
}

}  // namespace

stage_recorder* recording_session::stage_of(const call_site& site) {
  stage_recorder* stage = own_stage();
  return stage != nullptr && !is_called_by_nccl(site.caller) ? stage : nullptr;
}

void recording_session::note_side_effect(const call_site& site, side_effect effect) {
  if (effect == side_effect::opaque_handle) {
    return recorder_.refuse_all(fmt::format(
        "the program has called {}, and Medusa cannot find such handles in arguments", site.name));
  }
  stage_recorder* stage = stage_of(site);
  if (stage == nullptr) return;
  switch (effect) {
    case side_effect::lasting:
      return stage->must_run(fmt::format("it calls {}, whose effect a restore does not repeat", site.name));
    // Communicators are known by the order of their creation, so every start has to create them all.
    case side_effect::communicator: return stage->refuse("it creates an NCCL communicator");
    default: return stage->refuse(fmt::format("it calls {}, whose effect Medusa cannot repeat", site.name));
  }
}

// ---- Memory in the fixed range

bool recording_session::prepare_memory() {
  recorder_.prepare_memory();
  return process_.memory.is_serving();
}

void recording_session::note_freeing(const allocation& freed, CUstream stream) {
  recorder_.note_freed(freed);
  stage_recorder* stage = own_stage();
  if (stage == nullptr) return;
  stage->note_gone(freed.addresses());
  if (freed.stage_id() != current_stage_id())
    stage->refuse(fmt::format("it frees {}, which it did not allocate", describe(freed.record)));
  recorder_.scramble(freed, stream);
}

void recording_session::note_peer_buffer_opened(std::uint64_t address) {
  stage_recorder* stage = own_stage();
  if (stage != nullptr && process_.memory.find(address).value().stage_id() != current_stage_id())
    stage->refuse(fmt::format("it opens the peer's buffer at {:#x} again", address));
}

// The driver chooses the address of an allocation node, so a stage's graphs get plain memory instead.
std::uint64_t recording_session::allocate_for_graph(CUstream stream, std::uint64_t size,
                                                    const std::function<std::uint64_t()>& allocate) {
  stage_recorder* stage = own_stage();
  if (stage == nullptr) return 0;
  const std::optional<stream_capture> open = stream_capture_of(stream);
  if (!open || !open->is_active) return 0;
  std::uint64_t address = stage->reuse(open->id, stream, size);
  if (address == 0) address = allocate();
  if (address != 0) stage->note_graph_memory(open->id, {address, size});
  return address;
}

void recording_session::note_freed_in_graph(std::uint64_t stream_capture_id, CUstream stream,
                                            const allocation& freed) {
  if (stage_recorder* stage = own_stage()) stage->keep_for_reuse(stream_capture_id, stream, freed);
}

// ---- Memory that the driver places

CUresult recording_session::query_free_memory(std::size_t* free, const std::size_t*,
                                              const driver_call& call) {
  const CUresult status = call();
  if (stage_recorder* stage = own_stage()) stage->note_free_memory_query();
  if (status == CUDA_SUCCESS && free != nullptr) graph_recorder_.note_free_memory(*free);
  return status;
}

void recording_session::note_obtained(const call_site& site, driver_memory_kind kind, range addresses,
                                      CUstream stream) {
  active_session::note_obtained(site, kind, addresses, stream);
  const bool is_attached = kind == driver_memory_kind::registered || kind == driver_memory_kind::mapped;
  if (stage_recorder* stage = stage_of(site); stage != nullptr && is_attached && addresses.size != 0)
    stage->note_attached(addresses.address);
}

CUresult recording_session::give_back(const call_site& site, range addresses, const driver_call& call) {
  const std::vector<driver_allocation> returned = process_.driver_memory.starting_in(addresses);
  const CUresult status = active_session::give_back(site, addresses, call);
  stage_recorder* stage = stage_of(site);
  if (status != CUDA_SUCCESS || stage == nullptr) return status;
  for (const driver_allocation& one : returned) {
    stage->note_gone(one.addresses);
    if (one.stage_id == current_stage_id()) continue;
    stage->must_run(fmt::format("it calls {} on {} at {:#x}, which is older than the stage", site.name,
                                describe(one.kind), one.addresses.address));
  }
  return status;
}

// ---- The program's own virtual memory

void recording_session::note_memory_created(CUmemGenericAllocationHandle handle, std::uint64_t size,
                                            const CUmemAllocationProp& properties) {
  if (stage_recorder* stage = own_stage()) stage->note_created(handle, size, properties);
}

void recording_session::note_memory_exporting(CUmemGenericAllocationHandle handle) {
  if (stage_recorder* stage = own_stage()) stage->note_exported(handle);
}

void recording_session::note_memory_releasing(CUmemGenericAllocationHandle handle) {
  if (stage_recorder* stage = own_stage()) stage->note_released(handle);
}

void recording_session::note_mapped(CUmemGenericAllocationHandle handle, range addresses) {
  if (stage_recorder* stage = own_stage()) stage->note_mapped(handle, addresses);
}

void recording_session::refuse_changes_to(const std::vector<mapping>& changed, const char* change) {
  for (const mapping& one : changed) {
    if (current_stage_id() == 0 || one.stage_id == current_stage_id()) continue;
    refuse_stage(
        fmt::format("it {} the memory at {:#x}, which it did not map", change, one.addresses.address));
  }
}

void recording_session::note_unmapped(range addresses, const std::vector<mapping>& removed) {
  refuse_changes_to(removed, "unmaps");
  if (stage_recorder* stage = own_stage()) stage->note_gone(addresses);
}

void recording_session::note_access_changed(range addresses) {
  refuse_changes_to(process_.mappings.inside(addresses), "changes the access to");
}

// ---- Copies and fills

void recording_session::note_transferred(const call_site& site, const transfer& work, CUstream stream) {
  if (work.to.type == CU_MEMORYTYPE_ARRAY) return note_side_effect(site, side_effect::unrepeatable);
  // Medusa cannot tell whether an array will hold the same in another start.
  if (work.from.type == CU_MEMORYTYPE_ARRAY) note_side_effect(site, side_effect::lasting);
  const written_box box = box_of(work);
  stage_recorder* stage = stage_of(site);
  try {
    if (stream != nullptr && stream_capture_of(stream)) return;  // it became a graph node, and has not run
  } catch (const driver_error& failure) {
    if (stage != nullptr) stage->refuse(failure.what());
  }
  if (current_stage_id() == 0) note_write_outside_stage(recorder_.threads(), box);
  if (stage != nullptr) stage->note_write(box);
}

// ---- Contexts, stream captures and events

void recording_session::note_limit_set(const call_site& site, CUlimit, std::size_t) {
  note_side_effect(site, side_effect::unrepeatable);
  graph_recorder_.note_limit();
}

void recording_session::end_context(CUcontext, std::uint32_t, const std::function<bool()>& end) {
  if (end()) refuse_stage("it destroys a context");
}

// The failed capture's graph is destroyed unseen, and a later graph could get the handles that the log holds.
void recording_session::note_stream_capture_failed() {
  if (stage_recorder* stage = own_stage(); stage != nullptr && !stage->collectives().is_empty())
    stage->refuse("one of its captures failed after NCCL calls had been captured");
}

void recording_session::note_event_created(CUevent event, unsigned flags) {
  const std::uint32_t stage_id = current_stage_id();
  recorder_.seen().note_event(event, {stage_id, flags, stage_id != 0 ? current_context() : nullptr});
}

// A restore waits for this process's earlier work, which covers every other event. A captured wait is a part
// of its graph.
void recording_session::note_event_awaited(const call_site& site, CUevent event, CUstream stream) {
  if (own_stage() == nullptr) return;
  const std::optional<created_event> created = recorder_.seen().event(event);
  stage_recorder* stage = created && created->is_interprocess() ? stage_of(site) : nullptr;
  if (stage == nullptr) return;
  stage->attempt([&] {
    if (stream != nullptr && stream_capture_of(stream)) return;
    stage->must_run(fmt::format(
        "it waits for an interprocess event with {}, and a restore would not wait for the other process",
        site.name));
  });
}

// ---- Graphs

CUresult recording_session::instantiate(const instantiation& wanted, const driver_call& as_usual) {
  const stopwatch clock;
  const CUresult status = as_usual();
  if (status != CUDA_SUCCESS) return status;
  graph_recorder_.record(wanted.graph, wanted.flags, clock.microseconds());
  if (stage_recorder* stage = own_stage()) stage->note_instantiated(wanted.graph);
  return status;
}

void recording_session::note_exec_updated(const call_site& site, CUgraphExec exec) {
  const auto is_it = [&](const auto& updated) { return updated.first == exec; };
  if (stage_of(site) != nullptr && std::ranges::none_of(updated_execs_, is_it))
    updated_execs_.emplace_back(exec, site.name);
}

// An update does not outlive its executable graph, so the stage can be saved again.
CUresult recording_session::destroy_exec(CUgraphExec exec, const driver_call& call) {
  const CUresult status = call();
  if (status == CUDA_SUCCESS && own_stage() != nullptr)
    std::erase_if(updated_execs_, [&](const auto& updated) { return updated.first == exec; });
  return status;
}

void recording_session::note_graph_editing() {
  if (stage_recorder* stage = own_stage()) stage->note_graph_edited();
}

void recording_session::note_graph_destroying(CUgraph graph) {
  if (stage_recorder* stage = own_stage()) stage->note_graph_destroyed(graph);
}

// ---- Code

void recording_session::note_module_loaded(void* module, const load_request& request) {
  active_session::note_module_loaded(module, request);
  recorder_.note_loaded(module);
  graph_recorder_.note_loaded(module);
}

bool recording_session::release_module(void* module) {
  if (stage_recorder* stage = own_stage()) note_unloading(*stage, process_.modules, module);
  recorder_.seen().forget_globals(module);
  return process_.modules.release(module);
}

void recording_session::note_global_found(void* module, const global_variable& variable) {
  recorder_.seen().note_global(module, variable);
}

void recording_session::note_configured(const call_site& site, CUfunction function, CUkernel kernel,
                                        CUcontext context, std::optional<CUfunc_cache> preference) {
  if (stage_recorder* stage = stage_of(site)) stage->note_attribute(function, kernel, context, preference);
}

// ---- NCCL

void recording_session::note_group_starting(const call_site& site) {
  if (stage_recorder* stage = stage_of(site)) stage->collectives().enter_group();
}

ncclResult_t recording_session::end_group(const call_site& site, const nccl_call& call) {
  stage_recorder* stage = stage_of(site);
  if (stage == nullptr) return call();
  stage->attempt([&] { stage->collectives().expect_group_end(); });
  return leave_group(site, *stage, call());
}

ncclResult_t recording_session::run_collective(const call_site& site, const live_collective& described,
                                               CUstream stream, const nccl_call& call) {
  stage_recorder* stage = stage_of(site);
  if (stage == nullptr) return call();
  stage->collectives().enter_group();
  stage->attempt([&] { stage->collectives().add_call(described, stream); });
  return leave_group(site, *stage, call());
}

}  // namespace medusa
