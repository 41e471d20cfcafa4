// Executable graphs. A launch runs the nodes one at a time, in an order that obeys the edges and
// is otherwise as unlike the order of creation as can be, so that a missing edge changes the result.

#include "emulator/driver/graph_exec.hpp"

#include <algorithm>
#include <bit>
#include <queue>

#include "emulator/driver/address_space.hpp"
#include "emulator/driver/capture.hpp"

namespace medusa::emulator {
namespace {

constexpr std::uint64_t bytes_per_node = 3 << 10;

// The condition cannot change, so the branch is chosen once.
void add_branch(const nested_work& branches, snapshot& into) {
  if (!branches.condition) not_emulated("a conditional node whose handle has no default value");
  const bool holds = *branches.condition != 0;
  if (branches.branching == CU_GRAPH_COND_TYPE_WHILE && holds) not_emulated("a loop that a kernel must end");
  const unsigned chosen = branches.branching == CU_GRAPH_COND_TYPE_SWITCH ? *branches.condition
                          : holds                                         ? 0
                                                                          : 1;
  if (chosen < branches.graphs.size()) flatten(*find_graph(branches.graphs[chosen]), into);
}

void add_child(const node& added, snapshot& into) {
  const child_span start{added.handle(), into.steps.size(), into.shape.size()};
  flatten(*find_graph(added.as<nested_work>(CU_GRAPH_NODE_TYPE_GRAPH).graphs[0]), into);
  into.children.push_back(start);
}

void add_step(const node& added, snapshot& into) {
  const CUgraphNodeType type = added.content->type;
  if (type == CU_GRAPH_NODE_TYPE_CONDITIONAL) return add_branch(added.as<nested_work>(type), into);
  if (type == CU_GRAPH_NODE_TYPE_GRAPH) return add_child(added, into);
  if (type == CU_GRAPH_NODE_TYPE_KERNEL) added.as<kernel_work>().validate();
  into.needs_preparation |= type >= CU_GRAPH_NODE_TYPE_WAIT_EVENT;
  into.steps.push_back({.source = added.handle(), .content = added.content, .dropped = added.is_dropped()});
}

// The order of a node's dependencies counts, as it does for NVIDIA's driver.
std::uint64_t fingerprint_of_edges(const node& of, const std::vector<std::size_t>& turns) {
  constexpr std::uint64_t multiplier = 0x9e3779b97f4a7c15;
  std::uint64_t result = 0;
  for (const edge& incoming : of.dependencies) {
    result = (result + turns[incoming.other->position]) * multiplier;
    result = (result + std::bit_cast<std::uint64_t>(incoming.data)) * multiplier;
  }
  return result;
}

CUgraphExec instantiate(CUgraph handle, std::uint64_t flags) {
  const auto current = current_context();
  const auto source = find_graph(handle);
  refuse_if_unsafe();
  require(flags < 2 * CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY, "unknown flags");
  require((flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) == 0 ||
              (flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH) == 0,
          "DEVICE_LAUNCH excludes AUTO_FREE_ON_LAUNCH");
  require(!source->being_captured, "a capture is adding to the graph", CUDA_ERROR_ILLEGAL_STATE);
  require(!source->has_memory_nodes() || !find_if_live<graph_exec>(source->last_exec),
          "a graph with memory nodes has one executable graph at a time");
  require(settings().misbehaves != misbehaviour::no_memory || source->last_added_kernel == nullptr,
          "MEDUSA_EMULATOR_MISBEHAVE asks for it", CUDA_ERROR_OUT_OF_MEMORY);
  auto contents = std::make_shared<snapshot>();
  contents->steps.reserve(source->nodes.size());
  flatten(*source, *contents);
  memory_charge charge(current->device, contents->steps.size() * bytes_per_node);
  const auto created = create<graph_exec>(current);
  created->contents = std::move(contents);
  created->flags = flags & ~std::uint64_t{CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD};
  created->charge = std::move(charge);
  return source->last_exec = created->handle();
}

bool is_event_step(const step& one) {
  return one.content->type == CU_GRAPH_NODE_TYPE_WAIT_EVENT ||
         one.content->type == CU_GRAPH_NODE_TYPE_EVENT_RECORD;
}

std::shared_ptr<event> event_of(const step& one) {
  return find<event>(static_cast<const event_work&>(*one.content).event, CUDA_ERROR_INVALID_VALUE);
}

// Checks the events and allocations, and notes which allocations will outlive the launch.
void prepare_resources(const graph_exec& exec) {
  std::map<mapping*, bool> allocated;
  for (const step& one : exec.contents->steps) {
    if (is_event_step(one)) event_of(one)->check();
    const bool allocates = one.content->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC;
    if (!allocates && one.content->type != CU_GRAPH_NODE_TYPE_MEM_FREE) continue;
    mapping* memory =
        addresses().starting_at(allocates ? static_cast<const allocation_work&>(*one.content).parameters.dptr
                                          : static_cast<const free_work&>(*one.content).address);
    require(memory != nullptr && memory->kind == memory_kind::pooled, "a free node's allocation is gone");
    bool& is_allocated = allocated.try_emplace(memory, memory->freeable).first->second;
    require(allocates || is_allocated, "a free node's memory is not allocated");
    require(
        !allocates || !is_allocated || (exec.flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH) != 0,
        "an allocation of the last launch has not been freed");
    is_allocated = allocates;
  }
  for (const auto& [memory, is_allocated] : allocated) memory->freeable = is_allocated;
}

// What each event node waits for or reaches. Events take these states at the launch call.
std::vector<shared_milestone> bind_events(const snapshot& contents) {
  std::vector<shared_milestone> bound;
  for (const step& one : contents.steps) {
    if (!is_event_step(one)) continue;
    const auto target = event_of(one);
    const bool records = one.content->type == CU_GRAPH_NODE_TYPE_EVENT_RECORD;
    bound.push_back(records ? std::make_shared<milestone>() : target->newest_record());
    if (records) target->record(bound.back());
  }
  return bound;
}

void run_steps(const snapshot& contents, const std::vector<shared_milestone>& events, context& runner) {
  auto next_event = events.begin();
  for (const step& one : contents.steps) {
    switch (one.content->type) {
      case CU_GRAPH_NODE_TYPE_WAIT_EVENT: wait_for(*next_event++); break;
      case CU_GRAPH_NODE_TYPE_EVENT_RECORD: (*next_event++)->reach(); break;
      case CU_GRAPH_NODE_TYPE_EMPTY: break;
      default:
        if (one.enabled && !one.dropped) execute(*one.content, runner);
    }
  }
}

}  // namespace

// Of the nodes that are ready, the newest goes first.
void flatten(const graph& source, snapshot& into) {
  into.user_objects.insert(into.user_objects.end(), source.user_objects.begin(), source.user_objects.end());
  std::vector<std::size_t> waiting_for(source.nodes.size());
  std::vector<std::size_t> turns(source.nodes.size());
  std::priority_queue<std::size_t> ready;
  std::size_t left = 0;
  for (const node* one : source.nodes) {
    if (one == nullptr) continue;
    ++left;
    waiting_for[one->position] = one->dependencies.size();
    if (one->dependencies.empty()) ready.push(one->position);
  }
  into.shape.push_back({.edges = left});
  for (; !ready.empty(); --left) {
    const node& next = *source.nodes[ready.top()];
    ready.pop();
    into.shape.push_back({next.handle(), next.content->type, fingerprint_of_edges(next, turns)});
    turns[next.position] = left;
    add_step(next, into);
    for (const edge& outgoing : next.dependents) {
      if (--waiting_for[outgoing.other->position] == 0) ready.push(outgoing.other->position);
    }
  }
  require(left == 0, "the graph has a cycle");
}

namespace api {

void graph_instantiate_with_flags(CUgraphExec* handle, CUgraph source, unsigned long long flags) {
  CUgraphExec& result = given(handle);
  require((flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) == 0, "UPLOAD needs cuGraphInstantiateWithParams");
  result = instantiate(source, flags);
}

void graph_instantiate_with_params(CUgraphExec* handle, CUgraph source,
                                   CUDA_GRAPH_INSTANTIATE_PARAMS* parameters) {
  CUgraphExec& result = given(handle);
  given(parameters).result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
  parameters->hErrNode_out = nullptr;
  if ((parameters->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) != 0)
    refuse_if_capturing(*stream_for_work(parameters->hUploadStream));
  result = instantiate(source, parameters->flags);
  parameters->result_out = CUDA_GRAPH_INSTANTIATE_SUCCESS;
}

void graph_exec_get_flags(CUgraphExec handle, cuuint64_t* flags) { given(flags) = find_exec(handle)->flags; }

void graph_exec_destroy(CUgraphExec handle) {
  const auto doomed = find_exec(handle);
  refuse_if_unsafe();
  retire(doomed->id);
}

void graph_upload(CUgraphExec handle, CUstream in) {
  const auto target = stream_for_work(in);
  const auto exec = find_exec(handle);
  refuse_if_capturing(*target);
  exec->last_launch = target->enqueue(nullptr, exec->last_launch);
}

void graph_launch(CUgraphExec handle, CUstream in) {
  const auto target = stream_for_work(in);
  const auto exec = find_exec(handle);
  refuse_if_capturing(*target);
  exec->owner->check();
  std::vector<shared_milestone> events;
  if (exec->contents->needs_preparation) {
    prepare_resources(*exec);
    events = bind_events(*exec->contents);
  }
  exec->last_launch = target->enqueue([contents = exec->contents, events = std::move(events),
                                       runner = target->owner] { run_steps(*contents, events, *runner); },
                                      exec->last_launch);
}

}  // namespace api
}  // namespace medusa::emulator
