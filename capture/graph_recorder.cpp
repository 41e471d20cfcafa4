#include "capture/graph_recorder.hpp"

#include <sys/stat.h>

#include "runtime/graphs/live_nodes.hpp"
#include "runtime/identity.hpp"
#include "serialization/unstaged.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

// A server may instantiate graphs for as long as it runs.
constexpr std::uint64_t most_graphs = 10'000;
constexpr std::uint64_t most_nodes = 5'000'000;

void add_kernels(CUgraph handle, stage_tables& tables) {
  for (CUgraphNode one : live::nodes_of(handle)) {
    CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
    MEDUSA_CUDA(cuGraphNodeGetType, one, &type);
    if (CUgraph child = nullptr; type == CU_GRAPH_NODE_TYPE_GRAPH) {
      MEDUSA_CUDA(cuGraphChildGraphNodeGetGraph, one, &child);
      add_kernels(child, tables);
    }
    if (type != CU_GRAPH_NODE_TYPE_KERNEL) continue;
    CUDA_KERNEL_NODE_PARAMS launch{};
    MEDUSA_CUDA(cuGraphKernelNodeGetParams, one, &launch);
    try {
      static_cast<void>(tables.kernel(launch));
    } catch (const unsaveable&) {  // NOLINT(bugprone-empty-catch): a kernel of NCCL's, for example
    }
  }
}

}  // namespace

// The record of one graph, while it is being filled in.
struct graph_recorder::draft {
  explicit draft(recording_context& shared)
      : record{.devices = shared.process.devices.describe()},
        tables(shared.process, shared.seen, shared.declared, record, 0) {
    CUcontext context = current_context();
    if (context == nullptr) fail<unsaveable>("no CUDA context was current");
    record.device = tables.device(context);
  }

  stage_record record;
  stage_tables tables;
};

graph_recorder::graph_recorder(process_state& process, recorder& stages, const std::string& journal_folder)
    : process_(process), stages_(stages), folder_(journal_folder + unstaged::journal_folder) {}

void graph_recorder::note_loaded(void* module_or_library) {
  if (has_ended_ || !process_.memory.is_serving()) return;
  const module_pointer module = process_.modules.by_handle(module_or_library);
  // The driver writes logs for the caller of cuModuleLoadDataEx, which a module loaded earlier would not.
  if (!module || module->has_host_options || module->call == load_call::module_data_with_options) return;
  const std::lock_guard lock(mutex_);
  std::erase_if(loaded_late_, [](const module_pointer& one) { return one.use_count() == 1; });
  loaded_late_.insert(module);
}

void graph_recorder::note_free_memory(std::uint64_t bytes) {
  if (has_ended_) return;
  const std::lock_guard lock(mutex_);
  find_sizing_query();
  open_queries_[process_.memory.held() + bytes / 8] = ++queries_;
}

void graph_recorder::note_limit() {
  const std::lock_guard lock(mutex_);
  sizing_query_ = ++queries_;
}

void graph_recorder::find_sizing_query() {
  const std::uint64_t held = process_.memory.held();
  while (!open_queries_.empty() && open_queries_.begin()->first < held)
    sizing_query_ = std::max(sizing_query_, open_queries_.extract(open_queries_.begin()).mapped());
}

void graph_recorder::begin_journal() {
  mkdir(folder_.c_str(), 0700);  // if this fails, creating the journal reports it
  journal_.emplace(folder_);
  context_.emplace(process_, stages_.seen(), *journal_);
  if (!process_.memory.is_serving())
    fail("the fixed address range cannot be used. `medusa doctor` checks this machine");
  identity_ = process_identity(process_.devices);
  program_ = describe_file(program_path());
  journal_->append(process_began{0, 1, random_number(), process_.machine(), process_.memory.addresses()});
}

chunk_id graph_recorder::save(draft& drafted) {
  stage_record& record = drafted.record;
  static_cast<void>(drafted.tables.finish(*journal_, context_->images));
  for (module_record& described : record.modules) {
    const module_pointer module = process_.modules.find(described);
    if (described.copy != 0 || !loaded_late_.contains(module)) continue;
    const image_view image = process_.modules.image_of(*module);
    std::vector<blob>& parts = context_->images[module];
    for (std::size_t i = parts.size(); i < image.parts.size(); ++i)
      parts.push_back(put_blob(*journal_, image.parts[i]));
    described.parts = parts;
    described.wrapper_version = image.wrapper_version;
  }
  config_record config = identity_;
  find_sizing_query();
  if (sizing_query_ != 0) config.entries.push_back({unstaged::queries_key, std::to_string(sizing_query_)});
  record.config = put_record(*journal_, config);
  record.names = put_record(*journal_, names_record{});
  record.files = {program_};
  return put_record(*journal_, record);
}

void graph_recorder::save_graph(CUgraph handle, std::uint64_t flags, stage_entry& entry) {
  draft drafted(*context_);
  stage_record& record = drafted.record;
  const context_scope scope(process_.devices.context(record.device));
  const auto pointers = std::make_unique<pointer_finder>(process_, stages_.seen(), drafted.tables);
  const collective_log no_collectives;
  std::vector<std::string> warnings;  // dropped, since the program makes the graph itself in every start
  live_graph_reader reader(record, drafted.tables, *pointers, no_collectives, warnings);

  const std::string key = std::to_string(graphs_);
  graph_entry& stored = record.graphs.emplace_back(context_->graphs.put(reader.read(handle, key)));
  stored.key = key;
  stored.instantiate_flags = flags;
  for (const auto& [serial, use] : pointers->uses()) record.dependencies.push_back(use.buffer.record);
  const std::vector<std::uint32_t> joins = live::edges_of(handle, live::nodes_of(handle)).joins;
  if (!joins.empty()) {
    const std::string_view bytes(reinterpret_cast<const char*>(joins.data()), joins.size() * sizeof joins[0]);
    record.values.push_back({unstaged::joins_key, put_blob(*journal_, bytes)});
  }
  entry.record = save(drafted);
  entry.nodes = stored.nodes;
}

// The kernels of a graph that cannot be saved can still be loaded early.
void graph_recorder::save_kernels(CUgraph handle) {
  stage_entry entry;
  try {
    draft drafted(*context_);
    const context_scope scope(process_.devices.context(drafted.record.device));
    add_kernels(handle, drafted.tables);
    entry.record = save(drafted);
  } catch (const error&) {
    return;
  }
  journal_->append(stage_recorded{entry});
}

bool graph_recorder::has_room() {
  if (graphs_ < most_graphs && nodes_ < most_nodes) return true;
  has_ended_ = true;
  journal_->append(warning_given{
      fmt::format("only the first {} of a process are recorded", count_text(graphs_, "graph"))});
  return false;
}

void graph_recorder::append(CUgraph handle, std::uint64_t flags, std::uint64_t microseconds) {
  if (process_.devices.current()) stages_.prepare_memory();
  if (!journal_) begin_journal();
  if (!has_room()) return;
  ++graphs_;
  stage_entry entry{.graphs = 1, .microseconds = microseconds};
  try {
    save_graph(handle, flags, entry);
  } catch (const error& failure) {
    entry.always_runs = failure.what();
    save_kernels(handle);
  }
  nodes_ += entry.nodes;
  journal_->append(stage_recorded{entry, process_.memory.place_live()});
}

void graph_recorder::record(CUgraph handle, std::uint64_t flags, std::uint64_t microseconds) {
  if (has_ended_) return;
  const std::lock_guard lock(mutex_);
  try {
    if (!has_ended_) append(handle, flags, microseconds);
  } catch (const std::exception& failure) {
    has_ended_ = true;
    try {
      if (!journal_) throw;
      journal_->append(recording_failed{failure.what()});
    } catch (const std::exception&) {
      log_line(fmt::format("recording graphs has failed: {}", failure.what()));
    }
  }
}

void graph_recorder::withdraw() {
  const std::lock_guard lock(mutex_);
  has_ended_ = true;
  loaded_late_.clear();
  if (!journal_) return;
  process_.memory.forget_placements();
  try {
    journal_->append(graphs_withdrawn{});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the journal is marked as failed
  }
  context_.reset();
  journal_.reset();
}

}  // namespace medusa
