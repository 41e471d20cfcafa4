#include "restore/unstaged/prepared_graph.hpp"

#include <algorithm>
#include <set>

#include "serialization/unstaged.hpp"

namespace medusa {
namespace {

constexpr std::size_t most_sources = 64;

void add_operands(const graph& model, std::uint32_t device, std::set<std::uint64_t>& addresses) {
  // A prepared graph's copies and fills all run in the context that instantiates it.
  const auto add = [&](std::uint32_t runs_on, const place& where) {
    if (runs_on != device) fail("it copies or fills on another GPU than the one it was instantiated on");
    if (where.global == 0) addresses.insert(where.address);
  };
  for (const node& one : model.nodes) {
    if (const auto* copy = std::get_if<copy_node>(&one)) {
      add(copy->device, copy->from.base);
      add(copy->device, copy->to.base);
    } else if (const auto* fill = std::get_if<fill_node>(&one)) {
      add(fill->device, fill->to);
    } else if (const auto* parent = std::get_if<child_node>(&one)) {
      add_operands(parent->child.front(), device, addresses);
    } else if (std::holds_alternative<collective_node>(one)) {
      throw damaged_archive("a graph outside stages has NCCL calls");
    }
  }
}

blob joins_of(const stage_record& record) {
  const auto found = std::ranges::find(record.values, unstaged::joins_key, &value_record::key);
  return found == record.values.end() ? blob{} : found->bytes;
}

bool has_children(const graph& model) {
  return std::ranges::any_of(model.nodes,
                             [](const node& one) { return std::holds_alternative<child_node>(one); });
}

bool is_same_kind(const edge& a, const edge& b) {
  return a.from_port == b.from_port && a.to_port == b.to_port && a.type == b.type;
}

}  // namespace

std::vector<std::uint64_t> source_builder::operands_of(const stage_record& record) {
  body_ = {};
  reader_.get_into(model_, record.graphs.at(0), record);
  body_ = chain(record.graphs[0].body, record.graphs[0].key);
  std::set<std::uint64_t> addresses;
  add_operands(model_, record.device, addresses);
  return {addresses.begin(), addresses.end()};
}

void source_builder::add_events(restored_stage& stage) {
  CUcontext context = stage.contexts.at(stage.record.device);
  for (const event_record& record : stage.record.events) {
    CUevent& event = events_[{context, stage.events.size(), record.flags}];
    if (event == nullptr) MEDUSA_CUDA(cuEventCreate, &event, record.flags);
    stage.events.push_back(event);
  }
}

// The edges into a node with several go in one after another, in the program's order.
built_graph source_builder::build(const restored_stage& stage) {
  const std::string bytes = get_blob(chunks_, joins_of(stage.record));
  std::vector<bool> is_join(model_.edges.size());
  std::vector<edge> joins;
  for (std::size_t offset = 0; offset + 8 <= bytes.size(); offset += 8) {
    edge wanted;
    std::memcpy(&wanted.from, &bytes[offset], 4);
    std::memcpy(&wanted.to, &bytes[offset + 4], 4);
    std::size_t i = std::ranges::lower_bound(model_.edges, wanted) - model_.edges.begin();
    while (i < is_join.size() && is_join[i]) ++i;  // two nodes can have edges of several kinds
    if (i == is_join.size() || model_.edges[i].from != wanted.from || model_.edges[i].to != wanted.to)
      throw damaged_archive("a graph's joins are not among its edges");
    is_join[i] = true;
    joins.push_back(model_.edges[i]);
  }

  built_graph built = add_nodes(model_, stage);
  std::vector<live_edge> edges;
  const auto add = [&](const edge& one) {
    edges.push_back({built.nodes[one.from], built.nodes[one.to], one});
  };
  for (std::size_t i = 0; i < is_join.size(); ++i) {
    if (!is_join[i]) add(model_.edges[i]);
  }
  for (const edge& one : joins) {
    if (!edges.empty() && !is_same_kind(edges.back().saved, one))
      add_edges(built.graph.get(), std::exchange(edges, {}));
    add(one);
  }
  add_edges(built.graph.get(), edges);
  return built;
}

std::shared_ptr<source_graph> source_builder::write(restored_stage& stage) {
  const graph_entry& entry = stage.record.graphs.at(0);
  if (std::exchange(body_, {}) != chain(entry.body, entry.key)) reader_.get_into(model_, entry, stage.record);
  add_events(stage);
  const std::tuple shape{entry.shape, joins_of(stage.record).pieces, stage.contexts.at(stage.record.device)};
  if (const auto found = by_shape_.find(shape); found != by_shape_.end()) {
    try {
      const std::lock_guard lock(found->second->mutex);
      rewrite_graph(found->second->built, model_, stage);
      return found->second;
    } catch (const driver_error&) {
      by_shape_.erase(found);  // the driver may accept in a new node what it refused
    }
  }
  auto source = std::make_shared<source_graph>();
  source->built = build(stage);
  if (by_shape_.size() >= most_sources) by_shape_.clear();
  if (!has_children(model_)) by_shape_[shape] = source;
  return source;
}

void source_builder::forget_context(CUcontext context) {
  std::erase_if(events_, [&](const auto& one) { return std::get<CUcontext>(one.first) == context; });
}

prepared_graph prepare_graph(const std::shared_ptr<source_graph>& source, std::uint64_t flags) {
  const std::lock_guard lock(source->mutex);
  CUgraph graph = source->built.graph.get();
  prepared_graph prepared{nullptr, current_context(), source,
                          describe_graph(graph, flags, [](const digest&) { return true; })};
  MEDUSA_CUDA(cuGraphInstantiateWithFlags, &prepared.exec, graph, flags);
  return prepared;
}

void use_events(const prepared_graph& prepared, const graph_description& live) {
  if (live.events.empty()) return;
  const std::lock_guard lock(prepared.source->mutex);
  for (const auto& [number, waits, event] : live.events) {
    CUgraphNode node = prepared.description.nodes.at(number);
    if (waits) {
      MEDUSA_CUDA(cuGraphExecEventWaitNodeSetEvent, prepared.exec, node, event);
    } else {
      MEDUSA_CUDA(cuGraphExecEventRecordNodeSetEvent, prepared.exec, node, event);
    }
  }
}

void destroy(const prepared_graph& prepared) noexcept {
  try {
    const context_scope scope(prepared.context);
    destroy_executable(prepared.exec);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it goes with its context
  }
}

}  // namespace medusa
