#include "capture/stage_recorder.hpp"

#include <unistd.h>

#include <algorithm>

#include "support/text.hpp"

namespace medusa {
namespace {

std::pair<std::size_t, std::size_t> count_nodes_and_edges(CUgraph handle) {
  std::pair<std::size_t, std::size_t> counts;
  MEDUSA_CUDA(cuGraphGetNodes, handle, nullptr, &counts.first);
  MEDUSA_CUDA(cuGraphGetEdges, handle, nullptr, nullptr, nullptr, &counts.second);
  return counts;
}

std::string put_twice(const std::string& key) {
  return fmt::format(
      "it puts something else under key {}, which has been used already. Give each its own key",
      in_quotes(key));
}

std::string changed_after_put(const std::string& key) {
  return fmt::format("it changes graph {} after putting it. Put the graph as it is instantiated",
                     in_quotes(key));
}

}  // namespace

stage_recorder::stage_recorder(recording_context& context, std::string name, std::uint32_t stage_id,
                               std::vector<ballot> ballots, const void* caller)
    : context_(context),
      process_(context.process),
      history_{stage_id, std::move(ballots), context.baseline, context.declared,
               process_.mappings.newest_serial()},
      writes_(process_, context.seen, stage_id) {
  result_.entry.name = std::move(name);
  result_.entry.memory.held_at_begin = process_.memory.held();
  attempt([&] { begin(caller); });
}

void stage_recorder::begin(const void* caller) {
  CUcontext context = current_context();
  if (context == nullptr) fail<unsaveable>("no CUDA context was current when it began");
  record_.devices = process_.devices.describe();
  tables_.emplace(process_, context_.seen, context_.declared, record_, history_.stage_id);
  pointers_.emplace(process_, context_.seen, *tables_);
  reader_.emplace(record_, *tables_, *pointers_, collectives_, result_.warnings);
  record_.device = tables_->device(context);
  result_.entry.memory.free_at_begin = free_memory(context);

  context_.declared.update(context_.baseline.advance());
  record_.config = context_.declared.config();
  record_.names = context_.declared.names();
  add_file(program_path());
  if (const auto object = object_at(caller)) add_file(object->path);
  attempt_or_run([&] { state_at_begin_.emplace(process_.devices); });
}

void stage_recorder::add_file(const std::string& path) {
  if (std::ranges::find(record_.files, path, &file_record::path) != record_.files.end()) return;
  if (!context_.files.contains(path)) context_.files[path] = describe_file(path);
  record_.files.push_back(context_.files[path]);
}

void stage_recorder::refuse(const std::string& reason) {
  if (result_.entry.always_runs.empty()) result_.entry.always_runs = reason;
}

void stage_recorder::must_run(const std::string& reason) {
  if (objection_.empty()) objection_ = reason;
}

void stage_recorder::attempt(const std::function<void()>& work) {
  if (!result_.entry.always_runs.empty()) return;
  const stopwatch own;
  try {
    work();
  } catch (const std::exception& failure) {
    refuse(failure.what());
  }
  own_microseconds_ += own.microseconds();
}

void stage_recorder::attempt_or_run(const std::function<void()>& work) {
  try {
    work();
  } catch (const error& failure) {
    must_run(failure.what());
  }
}

void stage_recorder::put_graph(const std::string& key, CUgraph handle, std::uint64_t instantiate_flags) {
  attempt([&] {
    const context_scope scope(process_.devices.context(record_.device));
    graph_entry entry = context_.graphs.put(reader_->read(handle, key));
    entry.key = key;
    entry.instantiate_flags = instantiate_flags;
    result_.entry.nodes += entry.nodes;
    graphs_put_[handle] = {record_.graphs.size(), graph_edits_, count_nodes_and_edges(handle)};
    graphs_changed_.erase(handle);
    record_.graphs.push_back(std::move(entry));
  });
  ++result_.entry.graphs;
}

// Stores the graph again, and compares the ids of the chunks. The first graph of a shape was stored whole,
// and not as a difference, so a new writer has to store that one.
bool stage_recorder::is_saved_as(CUgraph handle, const graph_entry& entry) {
  try {
    const context_scope scope(process_.devices.context(record_.device));
    const graph now = reader_->read(handle, entry.key);
    const graph_entry again =
        entry.body == entry.base ? graph_writer(context_.chunks).put(now) : context_.graphs.put(now);
    return again.shape == entry.shape && again.body == entry.body;
  } catch (const error&) {
    return false;
  }
}

// The key may belong to an earlier stage. If it belongs to one of this stage's values, nothing needs doing: a
// restore has no graph with that key, and tells the program so.
void stage_recorder::put_graph_again(const std::string& key, CUgraph handle,
                                     std::uint64_t instantiate_flags) {
  attempt([&] {
    if (bytes_put_.contains(key)) return;
    const auto first = std::ranges::find(record_.graphs, key, &graph_entry::key);
    if (first == record_.graphs.end() || first->instantiate_flags != instantiate_flags ||
        !is_saved_as(handle, *first))
      must_run(put_twice(key));
  });
}

void stage_recorder::put_bytes_again(const std::string& key, std::string_view bytes) {
  if (std::ranges::find(record_.graphs, key, &graph_entry::key) != record_.graphs.end()) return;
  const auto first = bytes_put_.find(key);
  if (first == bytes_put_.end() || first->second != digest_of(bytes)) must_run(put_twice(key));
}

// Reading a graph is slow, so it is read again only after a sign of change.
void stage_recorder::note_instantiated(CUgraph handle) {
  const auto found = graphs_put_.find(handle);
  if (found == graphs_put_.end()) return;
  attempt([&] {
    const put_graph_state& put = found->second;
    const graph_entry& entry = record_.graphs[put.number];
    const bool may_differ = put.edits != graph_edits_ || put.nodes_and_edges != count_nodes_and_edges(handle);
    if (may_differ && !is_saved_as(handle, entry)) graphs_changed_[handle] = entry.key;
  });
}

void stage_recorder::note_graph_destroyed(CUgraph handle) {
  collectives_.forget(handle);
  graphs_put_.erase(handle);
  if (const auto changed = graphs_changed_.extract(handle)) must_run(changed_after_put(changed.mapped()));
}

void stage_recorder::put_value(const std::string& key, std::string_view bytes) {
  attempt([&] {
    bytes_put_[key] = digest_of(bytes);
    value_record value{key};
    std::string copy(bytes);
    try {
      pointers_->refresh();
      value.patches = pointers_->scan_value(copy);
      value.bytes = put_blob(context_.chunks, copy);
    } catch (const error& failure) {
      fail<unsaveable>("value {} cannot be saved: {}", in_quotes(key), failure.what());
    }
    record_.values.push_back(std::move(value));
  });
}

void stage_recorder::put_condition(const std::string& key, std::string_view bytes) {
  attempt([&] {
    bytes_put_[key] = digest_of(bytes);
    record_.values.push_back({key, put_blob(context_.chunks, bytes)});
  });
}

std::vector<range> stage_recorder::memory_used() {
  std::vector<range> used;
  attempt([&] {
    const context_scope scope(process_.devices.context(record_.device));
    process_.settle();
    pointers_->refresh();
    std::vector<range> touched;
    for (const logged_copy& copy : writes_.copies())
      touched.insert(touched.end(), {copy.from, {copy.to, copy.from.size}});
    for (const logged_copy& clone : writes_.clones()) {
      if (!process_.memory.not_scratch({clone.to, clone.from.size}).empty()) touched.push_back(clone.from);
    }
    for (const range& written : writes_.written()) {
      for (const range& part : process_.memory.not_scratch(written)) {
        touched.push_back(part);
        note_pointers_in(part);
      }
    }
    for (const std::uint64_t address : pointers_->pointed_at()) touched.push_back({address, 1});
    std::ranges::sort(touched, {}, [](const range& one) { return std::pair(one.address, one.size); });
    touched.erase(std::ranges::unique(touched).begin(), touched.end());
    used = std::move(touched);
  });
  return used;
}

// What the stage wrote may be a table of pointers.
void stage_recorder::note_pointers_in(range written) {
  const std::optional<allocation> holder = process_.memory.find(written.address);
  if (!holder || !holder->addresses().holds(written) ||
      (holder->kind() == memory_kind::reservation && !process_.mappings.covers(written)))
    return;
  for (std::uint64_t start = written.address; start < written.end(); start += limits::piece_bytes) {
    // The pieces overlap, so that a pointer on the seam is whole in one of them.
    const range piece{start, std::min(limits::piece_bytes + 7, written.end() - start)};
    std::string bytes = process_.devices.read(process_.device_of(start), piece);
    static_cast<void>(pointers_->scan_contents(bytes, {0, bytes.size()}, start));
  }
}

std::vector<range> stage_recorder::memory_allocated() {
  std::vector<range> allocated;
  attempt([&] {
    for (const allocation& one : process_.memory.newer_than(context_.baseline.newest_serial())) {
      if (one.stage_id() == history_.stage_id && one.kind() != memory_kind::imported && !one.is_graph_owned())
        allocated.push_back(one.addresses());
    }
    std::ranges::sort(allocated, {}, &range::address);
  });
  return allocated;
}

void stage_recorder::note_write(const written_box& box) {
  attempt([&] { writes_.add(box); });
}

void stage_recorder::note_attribute(CUfunction function, CUkernel kernel, CUcontext context,
                                    std::optional<CUfunc_cache> preference) {
  attempt([&] { tables_->keep_attributes({.func = function, .kern = kernel, .ctx = context}, preference); });
}

void stage_recorder::note_created(CUmemGenericAllocationHandle handle, std::uint64_t size,
                                  const CUmemAllocationProp& properties) {
  created_[handle] = std::make_shared<created_memory>(created_memory{properties, size});
}

void stage_recorder::note_mapped(CUmemGenericAllocationHandle handle, range addresses) {
  const auto found = created_.find(handle);
  const std::shared_ptr<created_memory> memory = found != created_.end() ? found->second : nullptr;
  history_.mapped[addresses.address] = memory;
  if (memory && (std::exchange(memory->was_mapped, true) || addresses.size != memory->size))
    memory->is_plain = false;
}

void stage_recorder::note_exported(CUmemGenericAllocationHandle handle) {
  if (const auto found = created_.find(handle); found != created_.end()) found->second->is_plain = false;
}

void stage_recorder::note_graph_memory(std::uint64_t capture, range allocated) {
  if (!allocating_captures_.emplace(allocated.address, capture).second)
    process_.memory.unmark_scratch(allocated);
}

void stage_recorder::keep_for_reuse(std::uint64_t capture, CUstream stream, const allocation& freed) {
  const auto allocator = allocating_captures_.find(freed.record.address);
  if (allocator != allocating_captures_.end() && allocator->second == capture)
    process_.memory.mark_scratch(freed.addresses());
  reusable_.emplace(std::tuple(capture, stream, freed.addresses().size), freed.record.address);
}

std::uint64_t stage_recorder::reuse(std::uint64_t capture, CUstream stream, std::uint64_t size) {
  const auto found = reusable_.extract({capture, stream, size});
  return found.empty() ? 0 : found.mapped();
}

void stage_recorder::look_for_lasting_effects() {
  for (const auto& [handle, key] : graphs_changed_) must_run(changed_after_put(key));
  for (const std::uint64_t address : attached_) {
    const std::optional<driver_allocation> live = process_.driver_memory.find(address);
    if (live && live->addresses.address == address && live->stage_id == history_.stage_id) {
      must_run(fmt::format(
          "it leaves {} of {} at {:#x}, which a restore does not repeat. Do that before the stage",
          size_text(live->addresses.size), describe(live->kind), address));
    }
  }
  if (!state_at_begin_) return;
  if (const auto changed = driver_state(process_.devices).difference_from(*state_at_begin_))
    must_run(
        fmt::format("it changes {}, which a restore does not repeat. Do that outside the stage", *changed));
}

void stage_recorder::save() {
  attempt_or_run([&] { look_for_lasting_effects(); });
  const context_scope scope(process_.devices.context(record_.device));
  stage_memory_saver memory(process_, context_.seen, *tables_, *pointers_, context_.chunks, history_, record_,
                            [&](const std::string& reason) { must_run(reason); });
  saved_memory saved = memory.save(writes_);
  for (std::string& warning : saved.warnings) result_.warnings.push_back(std::move(warning));
  result_.copy_sources = saved.copy_sources.all();
  result_.pinned_copy_sources = saved.pinned_copy_sources.all();
  attempt_or_run([&] { tables_->keep_waiting_attributes(); });
  for (const std::string& path : tables_->finish(context_.chunks, context_.images)) {
    // A file that is gone already was the stage's own temporary.
    if (context_.files.contains(path) || access(path.c_str(), F_OK) == 0) add_file(path);
  }
  // A stage that has to run leaves the scratch marks for the next saved stage.
  if (objection_.empty()) record_.scratch = process_.memory.take_new_scratch();
  result_.entry.record = put_record(context_.chunks, record_);
  const auto is_unchecked = [&](const auto& used) {
    return used.first->stage_id == history_.stage_id && used.first->is_from_heap;
  };
  if (process_.declared.config.all().empty() &&
      std::ranges::any_of(tables_->modules_in_use(), is_unchecked)) {
    result_.warnings.emplace_back(
        "it loads code that the program generated or read itself, so a restore cannot tell if that has been "
        "rebuilt. Cover it with medusa_set_config, or load it before the stage");
  }
  for (const auto& [serial, use] : pointers_->uses()) {
    if (!use.graph_user.empty()) result_.graph_buffers[serial] = use.graph_user;
  }
}

recorded_stage stage_recorder::finish(bool succeeded) {
  result_.entry.discarded = !succeeded;
  if (!succeeded) result_.entry.always_runs = "the program discarded it";
  // Waiting for the GPU to finish the stage's work counts as the stage's time, and not as Medusa's.
  const std::uint64_t own_until_now = own_microseconds_;
  attempt([&] { process_.settle(); });
  result_.entry.microseconds = stated_microseconds_.value_or(clock_.microseconds() - own_until_now);
  const std::uint64_t held = process_.memory.held();
  result_.entry.memory.temporary = std::max(process_.memory.take_peak(), held) - held;
  attempt([&] { save(); });
  if (is_saved(result_.entry) && !objection_.empty()) make_always_run(result_.entry, objection_);
  return std::move(result_);
}

}  // namespace medusa
