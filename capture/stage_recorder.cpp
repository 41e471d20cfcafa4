#include "capture/stage_recorder.hpp"

#include <unistd.h>

#include <algorithm>

#include "support/text.hpp"

namespace medusa {

stage_recorder::stage_recorder(recording_context& context, std::string name, std::uint32_t scope,
                               std::vector<ballot> ballots, const void* caller)
    : context_(context),
      process_(context.process),
      history_{scope, process_.memory.snapshot(), process_.mappings.snapshot(), std::move(ballots)},
      writes_(process_, scope) {
  result_.entry.name = std::move(name);
  result_.entry.memory.held_at_begin = process_.memory.held();
  attempt([&] { begin(caller); });
}

void stage_recorder::begin(const void* caller) {
  CUcontext context = current_context();
  if (context == nullptr) fail<unsaveable>("no CUDA context was current when it began");
  record_.devices = process_.devices.describe();
  tables_.emplace(process_, context_.seen, record_, history_.scope);
  pointers_.emplace(process_, context_.seen, *tables_);
  reader_.emplace(record_, *tables_, *pointers_, collectives_, result_.warnings);
  record_.device = tables_->device(context);
  result_.entry.memory.free_at_begin = free_memory(context);

  if (context_.declared_version != process_.declared.version) {
    context_.config = put_record(context_.chunks, process_.declared.effective_config());
    context_.declared_version = process_.declared.version;
  }
  record_.config = context_.config;
  std::optional<stage_setting>& setting = context_.setting;
  if (!setting || setting->declared_version != process_.declared.version ||
      setting->memory != history_.at_begin)
    setting.emplace(process_.declared, history_.at_begin, context_.chunks);
  history_.setting = &*setting;
  record_.names = setting->names;
  add_file(program_path());
  if (const auto object = object_at(caller)) add_file(object->path);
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
  if (result_.objection.empty()) result_.objection = reason;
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

void stage_recorder::put_graph(const std::string& key, CUgraph handle, std::uint64_t instantiate_flags) {
  attempt([&] {
    const context_scope scope(process_.devices.context(record_.device));
    graph_entry entry = context_.graphs.put(reader_->read(handle, key));
    entry.key = key;
    entry.instantiate_flags = instantiate_flags;
    result_.entry.nodes += entry.nodes;
    record_.graphs.push_back(std::move(entry));
  });
  ++result_.entry.graphs;
}

void stage_recorder::put_value(const std::string& key, std::string_view bytes) {
  attempt([&] {
    value_record value{key};
    std::string copy(bytes);
    try {
      pointers_->refresh();
      value.patches = pointers_->scan(copy);
      value.bytes = put_blob(context_.chunks, copy);
    } catch (const error& failure) {
      fail<unsaveable>("value {} cannot be saved: {}", in_quotes(key), failure.what());
    }
    record_.values.push_back(std::move(value));
  });
}

void stage_recorder::put_condition(const std::string& key, std::string_view bytes) {
  attempt([&] { record_.values.push_back({key, put_blob(context_.chunks, bytes)}); });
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
  for (std::uint64_t start = round_up(written.address, 8); start < written.end();
       start += limits::piece_bytes) {
    std::string bytes = process_.devices.read(process_.device_of(start),
                                              {start, std::min(limits::piece_bytes, written.end() - start)});
    static_cast<void>(pointers_->scan_aligned(bytes, {0, bytes.size()}));
  }
}

std::vector<range> stage_recorder::memory_allocated() {
  std::vector<range> allocated;
  attempt([&] {
    const std::shared_ptr<const memory_snapshot> memory = process_.memory.snapshot();
    for (const allocation& one : memory->all) {
      if (one.scope() == history_.scope && one.kind() != memory_kind::imported && !one.is_graph_owned())
        allocated.push_back(one.addresses());
    }
  });
  return allocated;
}

void stage_recorder::note_write(const written_box& box) {
  attempt([&] { writes_.add(box); });
}

void stage_recorder::note_attribute(CUfunction function, CUkernel kernel, CUcontext context) {
  attempt([&] { tables_->keep_attributes({.func = function, .kern = kernel, .ctx = context}); });
}

void stage_recorder::note_created(CUmemGenericAllocationHandle handle, std::uint64_t size,
                                  const CUmemAllocationProp& properties) {
  created_numbers_[handle] = history_.created.size();
  history_.created.push_back({properties, size});
}

void stage_recorder::note_mapped(CUmemGenericAllocationHandle handle, range addresses) {
  const auto found = created_numbers_.find(handle);
  if (found == created_numbers_.end()) {
    history_.created.push_back({.mapped_at = {addresses}, .is_plain = false});
    return;
  }
  created_memory& memory = history_.created[found->second];
  memory.mapped_at.push_back(addresses);
  if (memory.mapped_at.size() > 1 || addresses.size != memory.size) memory.is_plain = false;
}

void stage_recorder::note_exported(CUmemGenericAllocationHandle handle) {
  if (const auto found = created_numbers_.find(handle); found != created_numbers_.end())
    history_.created[found->second].is_plain = false;
}

void stage_recorder::keep_for_reuse(std::uint64_t capture, CUstream stream, const allocation& freed) {
  reusable_.emplace(std::tuple(capture, stream, freed.addresses().size), freed.record.address);
}

std::uint64_t stage_recorder::reuse(std::uint64_t capture, CUstream stream, std::uint64_t size) {
  const auto found = reusable_.extract({capture, stream, size});
  return found.empty() ? 0 : found.mapped();
}

void stage_recorder::save() {
  const context_scope scope(process_.devices.context(record_.device));
  stage_memory_saver memory(process_, context_.seen, *tables_, *pointers_, context_.chunks, history_,
                            record_);
  for (std::string& warning : memory.save(writes_)) result_.warnings.push_back(std::move(warning));
  for (const std::string& path : tables_->finish(context_.chunks, context_.images)) {
    // A file that is gone already was the stage's own temporary.
    if (context_.files.contains(path) || access(path.c_str(), F_OK) == 0) add_file(path);
  }
  result_.entry.record = put_record(context_.chunks, record_);
  result_.modules = tables_->modules_in_use();
  const auto is_unchecked = [&](const auto& used) {
    return used.first->scope == history_.scope && used.first->is_from_heap;
  };
  if (process_.declared.config.empty() && std::ranges::any_of(result_.modules, is_unchecked)) {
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
  // The GPU's share of the warm-up belongs to the stage's time.
  const std::uint64_t own_until_now = own_microseconds_;
  attempt([&] { process_.settle(); });
  result_.entry.microseconds = stated_microseconds_.value_or(clock_.microseconds() - own_until_now);
  const std::uint64_t held = process_.memory.held();
  result_.entry.memory.temporary = std::max(process_.memory.take_peak(), held) - held;
  attempt([&] { save(); });
  if (result_.entry.always_runs.empty() && !result_.objection.empty()) {
    result_.entry.always_runs = result_.objection;
    result_.entry.record = {};
    result_.was_saveable = true;
  }
  return std::move(result_);
}

}  // namespace medusa
