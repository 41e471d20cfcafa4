#include "emulator/driver/graph.hpp"

#include <algorithm>
#include <cstring>

#include "emulator/driver/capture.hpp"
#include "emulator/driver/quirks.hpp"
#include "emulator/driver/settings.hpp"

namespace medusa::emulator {
namespace {

struct user_object : object_of<object_kind::user_object, CUuserObject> {
  CUDA_HOST_NODE_PARAMS destructor{};
  std::uint64_t program_references = 0;
  std::uint64_t graph_references = 0;
};

// The destructor runs later, on a thread of the driver's.
void destroy_if_unused(const user_object& candidate) {
  if (candidate.program_references != 0 || candidate.graph_references != 0) return;
  start_driver_thread([call = candidate.destructor] { call.fn(call.userData); });
  retire(candidate.id);
}

user_reference make_reference(const std::shared_ptr<user_object>& held) {
  ++held->graph_references;
  return {new CUuserObject(held->handle()), [held](const CUuserObject* handle) {
            delete handle;
            --held->graph_references;
            destroy_if_unused(*held);
          }};
}

std::shared_ptr<user_object> find_user_object(CUuserObject handle, unsigned count) {
  require(count != 0 && count <= INT32_MAX, "the count is out of range");
  return find<user_object>(handle, CUDA_ERROR_INVALID_VALUE);
}

bool same_data(const CUgraphEdgeData& one, const CUgraphEdgeData& other) {
  return std::memcmp(&one, &other, sizeof one) == 0;
}

void check_edge(const work& from, const work& to, const CUgraphEdgeData& data) {
  require(same_data(data, {data.from_port, 0, data.type}), "reserved edge data must be 0");
  require(data.from_port <= CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER &&
              data.type <= CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC,
          "unknown port or type of edge");
  require(is_plain(data) || from.type == CU_GRAPH_NODE_TYPE_KERNEL, "only a kernel has ports");
  const bool programmatic = data.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
  require(!programmatic || (to.type == CU_GRAPH_NODE_TYPE_KERNEL && data.from_port != 0),
          "a programmatic edge goes from a kernel's port to a kernel");
  require(programmatic || data.from_port != CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
          "the programmatic port needs a programmatic edge");
}

// Searches the shorter list, so that a wide fork or join stays linear.
const edge* edge_between(const node& from, const node& to) {
  const bool forward = from.dependents.size() < to.dependencies.size();
  for (const edge& one : forward ? from.dependents : to.dependencies) {
    if (one.other == (forward ? &to : &from)) return &one;
  }
  return nullptr;
}

void connect(node& from, node& to, const CUgraphEdgeData& data) {
  from.dependents.push_back({&to, data});
  to.dependencies.push_back({&from, data});
}

void disconnect(node& from, node& to) {
  std::erase_if(from.dependents, [&](const edge& one) { return one.other == &to; });
  std::erase_if(to.dependencies, [&](const edge& one) { return one.other == &from; });
}

void connect_checked(node& from, node& to, const CUgraphEdgeData& data) {
  require(&from != &to && edge_between(from, to) == nullptr, "the edge is a loop, or exists already");
  check_edge(*from.content, *to.content, data);
  connect(from, to, data);
}

void destroy_node(node& doomed) {
  while (!doomed.dependencies.empty()) disconnect(*doomed.dependencies.back().other, doomed);
  while (!doomed.dependents.empty()) disconnect(doomed, *doomed.dependents.back().other);
  std::vector<node*>& nodes = doomed.home->nodes;
  nodes[doomed.position] = nullptr;
  // A graph whose last node is added and destroyed again and again must not grow.
  while (!nodes.empty() && nodes.back() == nullptr) nodes.pop_back();
  --doomed.home->counts[doomed.content->type];
  retire(doomed.id);
}

void require_removable(const graph& home) {
  require(!home.has_memory_nodes(), "nothing can be removed from a graph with memory nodes");
}

// The driver's protocol for lists. Without a buffer, the count is the total. With one, it is the
// capacity, and becomes the number written.
class listing {
 public:
  listing(CUgraphNode* first, CUgraphNode* second, CUgraphEdgeData* data, std::size_t* count)
      : first_(first), second_(second), data_(data), count_(given(count)) {
    require(first != nullptr || data == nullptr, "edge data needs the nodes");
  }

  void add(const node& first, const node* second = nullptr, const CUgraphEdgeData& data = {}) {
    if (first.is_lost() || (second != nullptr && second->is_lost())) return;
    if (first_ != nullptr) {
      if (total_ == count_) return;
      require(data_ != nullptr || is_plain(data), "an edge has data, which the caller did not ask for",
              CUDA_ERROR_LOSSY_QUERY);
      first_[total_] = first.handle();
      if (second_ != nullptr) second_[total_] = second->handle();
      if (data_ != nullptr) data_[total_] = data;
    }
    ++total_;
  }

  void finish() {
    if (first_ != nullptr) std::fill(first_ + total_, first_ + count_, nullptr);
    if (second_ != nullptr) std::fill(second_ + total_, second_ + count_, nullptr);
    count_ = total_;
  }

 private:
  CUgraphNode* first_;
  CUgraphNode* second_;
  CUgraphEdgeData* data_;
  std::size_t& count_;
  std::size_t total_ = 0;
};

void list_edges(const std::vector<edge>& edges, listing result) {
  for (const edge& one : edges) result.add(*one.other, nullptr, one.data);
  result.finish();
}

void list_nodes(CUgraph handle, bool roots_only, listing result) {
  const auto from_lost_node = [](const edge& incoming) { return incoming.other->is_lost(); };
  for (const node* one : find_graph(handle)->nodes) {
    if (one != nullptr && (!roots_only || std::ranges::all_of(one->dependencies, from_lost_node)))
      result.add(*one);
  }
  result.finish();
}

}  // namespace

bool is_plain(const CUgraphEdgeData& data) { return same_data(data, {}); }

void node::on_retire() {
  if (content->type != CU_GRAPH_NODE_TYPE_GRAPH && content->type != CU_GRAPH_NODE_TYPE_CONDITIONAL) return;
  for (CUgraph nested : static_cast<const nested_work&>(*content).graphs)
    retire(reinterpret_cast<std::uint64_t>(nested));
}

bool node::is_dropped() const {
  return is_lost() ||
         (home->last_added_kernel == handle() && settings().misbehaves == misbehaviour::dropped_node);
}

bool node::is_lost() const {
  return home->last_added_kernel == handle() && settings().misbehaves == misbehaviour::lost_node;
}

node& graph::add(shared_work content, const CUgraphNode* dependencies, const CUgraphEdgeData* edges,
                 std::size_t count) {
  node& added = *create<node>();
  added.home = this;
  added.position = nodes.size();
  added.content = std::move(content);
  nodes.push_back(&added);
  ++counts[added.content->type];
  try {
    require(count == 0 || dependencies != nullptr, "the dependencies are null");
    for (std::size_t at = 0; at < count; ++at) {
      connect_checked(member(dependencies[at]), added, edges != nullptr ? edges[at] : CUgraphEdgeData{});
    }
  } catch (...) {
    destroy_node(added);
    throw;
  }
  return added;
}

node& graph::member(CUgraphNode handle) const {
  node& found = *find_node(handle);
  require(found.home == this, "the node is another graph's");
  return found;
}

bool graph::has(CUgraphNodeType type) const { return counts[type] != 0; }

std::shared_ptr<graph> graph::clone() const {
  require(!has_memory_nodes() && !has(CU_GRAPH_NODE_TYPE_CONDITIONAL),
          "a graph with memory or conditional nodes cannot be cloned or nested", CUDA_ERROR_NOT_SUPPORTED);
  auto copy = create<graph>();
  copy->user_objects = user_objects;
  std::vector<node*> copies(nodes.size());
  for (const node* one : nodes) {
    if (one == nullptr) continue;
    shared_work content = one->content;
    if (content->type == CU_GRAPH_NODE_TYPE_GRAPH)
      content = make_child(*find_graph(one->as<nested_work>(content->type).graphs[0]));
    copies[one->position] = &copy->add(content, nullptr, nullptr, 0);
    copies[one->position]->original = one->handle();
    if (one->handle() == last_added_kernel) copy->last_added_kernel = copies[one->position]->handle();
  }
  for (const node* one : nodes) {
    if (one == nullptr) continue;
    for (const edge& incoming : one->dependencies)
      connect(*copies[incoming.other->position], *copies[one->position], incoming.data);
  }
  return copy;
}

void graph::on_retire() {
  for (const node* one : std::exchange(nodes, {})) {
    if (one != nullptr) retire(one->id);
  }
  user_objects.clear();
}

shared_work make_child(const graph& original) {
  const auto copy = original.clone();
  copy->implicit = true;
  auto result = std::make_shared<nested_work>(CU_GRAPH_NODE_TYPE_GRAPH);
  result->graphs = {copy->handle()};
  return result;
}

namespace api {

void graph_create(CUgraph* handle, unsigned flags) {
  CUgraph& result = given(handle);
  require(flags == 0, "the flags must be 0");
  result = create<graph>()->handle();
}

void graph_destroy(CUgraph handle) {
  const auto doomed = find_graph(handle);
  require(!doomed->implicit, "the graph belongs to a node");
  require(!doomed->being_captured, "a capture is adding to the graph", CUDA_ERROR_ILLEGAL_STATE);
  if (has(quirk::graph_destroy_is_unsafe)) refuse_if_unsafe();
  retire(doomed->id);
}

void graph_clone(CUgraph* handle, CUgraph original) {
  CUgraph& result = given(handle);
  result = find_graph(original)->clone()->handle();
}

void graph_node_find_in_clone(CUgraphNode* result, CUgraphNode original, CUgraph clone) {
  const std::vector<node*>& nodes = find_graph(clone)->nodes;
  const auto matches = [&](const node* one) { return one != nullptr && one->original == original; };
  // The clone is at the same place, unless a node before the original had been destroyed.
  const std::size_t position = find_node(original)->position;
  const auto found = position < nodes.size() && matches(nodes[position])
                         ? nodes.begin() + static_cast<std::ptrdiff_t>(position)
                         : std::find_if(nodes.begin(), nodes.end(), matches);
  require(found != nodes.end(), "the graph has no clone of the node");
  given(result) = (*found)->handle();
}

void graph_destroy_node(CUgraphNode handle) {
  const auto doomed = find_node(handle);
  require_removable(*doomed->home);
  destroy_node(*doomed);
}

void graph_node_get_type(CUgraphNode handle, CUgraphNodeType* type) {
  given(type) = find_node(handle)->content->type;
}

void graph_get_nodes(CUgraph handle, CUgraphNode* nodes, std::size_t* count) {
  list_nodes(handle, false, {nodes, nullptr, nullptr, count});
}

void graph_get_root_nodes(CUgraph handle, CUgraphNode* nodes, std::size_t* count) {
  list_nodes(handle, true, {nodes, nullptr, nullptr, count});
}

void graph_get_edges(CUgraph handle, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData* data,
                     std::size_t* count) {
  require((from == nullptr) == (to == nullptr), "only one end of the edges is asked for");
  listing result(from, to, data, count);
  for (const node* one : find_graph(handle)->nodes) {
    if (one == nullptr) continue;
    for (const edge& incoming : one->dependencies) result.add(*incoming.other, one, incoming.data);
  }
  result.finish();
}

void graph_node_get_dependencies(CUgraphNode handle, CUgraphNode* nodes, CUgraphEdgeData* data,
                                 std::size_t* count) {
  list_edges(find_node(handle)->dependencies, {nodes, nullptr, data, count});
}

void graph_node_get_dependent_nodes(CUgraphNode handle, CUgraphNode* nodes, CUgraphEdgeData* data,
                                    std::size_t* count) {
  list_edges(find_node(handle)->dependents, {nodes, nullptr, data, count});
}

void graph_add_dependencies(CUgraph handle, const CUgraphNode* from, const CUgraphNode* to,
                            const CUgraphEdgeData* data, std::size_t count) {
  const auto target = find_graph(handle);
  require(count == 0 || (from != nullptr && to != nullptr), "the nodes are null");
  std::size_t added = 0;
  try {
    for (; added < count; ++added) {
      connect_checked(target->member(from[added]), target->member(to[added]),
                      data != nullptr ? data[has(quirk::first_edge_record) ? 0 : added] : CUgraphEdgeData{});
    }
  } catch (...) {
    while (added-- > 0) disconnect(target->member(from[added]), target->member(to[added]));
    throw;
  }
}

void graph_remove_dependencies(CUgraph handle, const CUgraphNode* from, const CUgraphNode* to,
                               const CUgraphEdgeData* data, std::size_t count) {
  const auto target = find_graph(handle);
  require(count == 0 || (from != nullptr && to != nullptr), "the nodes are null");
  require_removable(*target);
  for (std::size_t at = 0; at < count; ++at) {
    const edge* found = edge_between(target->member(from[at]), target->member(to[at]));
    require(found != nullptr && same_data(found->data, data != nullptr ? data[at] : CUgraphEdgeData{}),
            "no such edge");
  }
  for (std::size_t at = 0; at < count; ++at) disconnect(target->member(from[at]), target->member(to[at]));
}

void user_object_create(CUuserObject* handle, void* data, CUhostFn destructor, unsigned references,
                        unsigned flags) {
  CUuserObject& result = given(handle);
  require(destructor != nullptr && references != 0, "the destructor is null, or the count is 0");
  require(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, "the flags must be NO_DESTRUCTOR_SYNC");
  const auto created = create<user_object>();
  created->destructor = {destructor, data};
  created->program_references = references;
  result = created->handle();
}

void user_object_retain(CUuserObject handle, unsigned count) {
  find_user_object(handle, count)->program_references += count;
}

void user_object_release(CUuserObject handle, unsigned count) {
  const auto found = find_user_object(handle, count);
  require(count <= found->program_references, "the program has fewer references");
  found->program_references -= count;
  destroy_if_unused(*found);
}

void graph_retain_user_object(CUgraph handle, CUuserObject object_handle, unsigned count, unsigned flags) {
  const auto target = find_graph(handle);
  const auto held = find_user_object(object_handle, count);
  require(flags <= CU_GRAPH_USER_OBJECT_MOVE, "unknown flags");
  require(flags == 0 || count <= held->program_references, "the program has fewer references");
  target->user_objects.insert(target->user_objects.end(), count, make_reference(held));
  if (flags != 0) held->program_references -= count;
}

void graph_release_user_object(CUgraph handle, CUuserObject object_handle, unsigned count) {
  std::vector<user_reference>& references = find_graph(handle)->user_objects;
  const auto released = std::partition(references.begin(), references.end(),
                                       [&](const user_reference& one) { return *one != object_handle; });
  require(count != 0 && count <= references.end() - released, "the graph has fewer references");
  references.resize(references.size() - count);
}

}  // namespace api
}  // namespace medusa::emulator
