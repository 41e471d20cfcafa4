#include "emulator/driver/capture.hpp"

#include <algorithm>
#include <unordered_set>

#include "emulator/driver/graph.hpp"

namespace medusa::emulator {

struct capture {
  std::uint64_t id = 0;
  std::uint64_t thread = 0;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::shared_ptr<graph> target;
  bool owns_graph = true;
  std::vector<stream*> members;        // the origin first; empty once the capture has ended
  std::vector<CUgraphNode> left_over;  // the frontiers of members that were destroyed
  bool invalidated = false;
};

namespace {

std::vector<std::shared_ptr<capture>>& open_captures() {
  return immortal<std::vector<std::shared_ptr<capture>>>();
}

[[noreturn]] void invalidate(capture& spoilt, CUresult status, const char* reason) {
  spoilt.invalidated = true;
  fail(status, reason);
}

template <class Predicate>
void refuse_where(CUresult status, const char* reason, Predicate conflicts) {
  bool any = false;
  for (const auto& open : open_captures()) {
    if (conflicts(*open)) any = open->invalidated = true;
  }
  require(!any, reason, status);
}

bool blocks_legacy_stream(const capture& open, const stream& legacy) {
  return std::any_of(open.members.begin(), open.members.end(), [&](const stream* member) {
    return member->owner == legacy.owner && member->is_blocking();
  });
}

void check_mode(CUstreamCaptureMode mode) {
  require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, "no such capture mode");
}

std::shared_ptr<stream> stream_to_begin(CUstream handle, CUstreamCaptureMode mode) {
  auto origin = find_stream(handle);
  origin->owner->check();
  check_mode(mode);
  require(!origin->is_legacy(), "the legacy stream cannot capture", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  require(!origin->capturing, "the stream is capturing already", CUDA_ERROR_ILLEGAL_STATE);
  return origin;
}

void begin(stream& origin, CUstreamCaptureMode mode, const std::shared_ptr<graph>& target, bool owns_graph) {
  static std::uint64_t captures = 0;
  origin.capturing =
      std::make_shared<capture>(capture{++captures, this_thread().id, mode, target, owns_graph, {&origin}});
  target->being_captured = true;
  open_captures().push_back(origin.capturing);
}

void end(const std::shared_ptr<capture>& ended, bool succeeded) {
  for (stream* member : std::exchange(ended->members, {})) {
    member->capturing.reset();
    member->captured = {};
  }
  ended->target->being_captured = false;
  if (!succeeded && ended->owns_graph) retire(ended->target->id);
  ended->target.reset();
  std::erase(open_captures(), ended);
}

// Whether the origin's next work would follow all that the other streams have captured.
bool is_joined(const capture& open) {
  std::unordered_set<CUgraphNode> missing(open.left_over.begin(), open.left_over.end());
  for (const stream* member : open.members)
    missing.insert(member->captured.nodes.begin(), member->captured.nodes.end());
  std::erase_if(missing, [](CUgraphNode handle) { return !find_if_live<node>(handle); });
  std::unordered_set<const node*> seen;
  std::vector<const node*> pending;
  for (CUgraphNode handle : open.members.front()->captured.nodes) {
    if (const auto last = find_if_live<node>(handle)) pending.push_back(last.get());
  }
  while (!pending.empty() && !missing.empty()) {
    const node* next = pending.back();
    pending.pop_back();
    missing.erase(next->handle());
    for (const edge& incoming : next->dependencies) {
      if (seen.insert(incoming.other).second) pending.push_back(incoming.other);
    }
  }
  return missing.empty();
}

void add_to_frontier(frontier& result, const graph& target, const CUgraphNode* nodes,
                     const CUgraphEdgeData* edges, std::size_t count) {
  require(count == 0 || nodes != nullptr, "the dependencies are null");
  for (std::size_t at = 0; at < count; ++at) {
    result.add(target.member(nodes[at]).handle(), edges != nullptr ? edges[at] : CUgraphEdgeData{});
  }
}

// Asking about the legacy stream fails as using it would, but spoils nothing.
CUstreamCaptureStatus status_of(const stream& asked) {
  for (const auto& open : open_captures()) {
    require(!asked.is_legacy() || !blocks_legacy_stream(*open, asked), "a blocking stream is capturing",
            CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  if (!asked.capturing) return CU_STREAM_CAPTURE_STATUS_NONE;
  return asked.capturing->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                      : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

}  // namespace

void check_capture_allows_work(const stream& target) {
  require(!target.capturing || !target.capturing->invalidated, "an earlier error invalidated the capture",
          CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  if (!target.is_legacy()) return;
  refuse_where(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream would wait for a capturing stream",
               [&](const capture& open) { return blocks_legacy_stream(open, target); });
}

void refuse_if_capturing(const stream& target) {
  if (!target.capturing) return;
  invalidate(*target.capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "this call cannot be captured");
}

void refuse_if_capturing_in(const context& owner) {
  refuse_where(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream of the context is capturing",
               [&](const capture& open) {
                 return std::any_of(open.members.begin(), open.members.end(),
                                    [&](const stream* member) { return member->owner.get() == &owner; });
               });
}

void refuse_captured_event(const event& observed) {
  require(!observed.recorded_in->members.empty(), "the event was last recorded in a capture that has ended");
  invalidate(*observed.recorded_in, CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture");
}

void refuse_if_unsafe() {
  const thread_state& thread = this_thread();
  if (thread.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  refuse_where(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "an open capture's mode forbids this call",
               [&](const capture& open) {
                 if (open.thread == thread.id) return open.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
                 return open.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                        thread.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
               });
}

void capture_work(stream& target, shared_work captured) {
  frontier before = target.captured;
  const bool is_kernel = captured->type == CU_GRAPH_NODE_TYPE_KERNEL;
  const bool starts_early =
      is_kernel && static_cast<const kernel_work&>(*captured)
                           .attributes.get(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
                           .programmaticStreamSerializationAllowed != 0;
  graph& into = *target.capturing->target;
  for (std::size_t at = 0; at < before.nodes.size(); ++at) {
    if (starts_early && into.member(before.nodes[at]).content->type == CU_GRAPH_NODE_TYPE_KERNEL) {
      before.edges[at] = {CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    } else if (!is_kernel && before.edges[at].type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC) {
      before.edges[at] = {};
    }
  }
  const node& added =
      into.add(std::move(captured), before.nodes.data(), before.edges.data(), before.nodes.size());
  target.captured = {{added.handle()}, {CUgraphEdgeData{}}};
}

void capture_wait(stream& waiter, const event& awaited) {
  const std::shared_ptr<capture>& source = awaited.recorded_in;
  if (!source) {
    if (!awaited.newest_record()) return;
    invalidate(*waiter.capturing, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
               "the event was recorded outside the capture");
  }
  require(!source->members.empty(), "the event was last recorded in a capture that has ended");
  require(!source->invalidated, "the event's capture is invalid", CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  if (waiter.is_legacy())
    invalidate(*source, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot capture");
  if (!waiter.capturing) {
    waiter.capturing = source;
    source->members.push_back(&waiter);
  } else if (waiter.capturing != source) {
    source->invalidated = true;
    invalidate(*waiter.capturing, CUDA_ERROR_STREAM_CAPTURE_MERGE, "the event is another capture's");
  }
  for (std::size_t at = 0; at < awaited.captured.nodes.size(); ++at) {
    waiter.captured.add(awaited.captured.nodes[at], awaited.captured.edges[at]);
  }
}

void abandon_capture(stream& member) {
  const std::shared_ptr<capture> open = std::exchange(member.capturing, nullptr);
  if (open->members.front() == &member) return end(open, false);
  std::erase(open->members, &member);
  open->left_over.insert(open->left_over.end(), member.captured.nodes.begin(), member.captured.nodes.end());
}

namespace api {

void stream_begin_capture(CUstream handle, CUstreamCaptureMode mode) {
  const auto origin = stream_to_begin(handle, mode);
  begin(*origin, mode, create<graph>(), true);
}

void stream_begin_capture_to_graph(CUstream handle, CUgraph graph_handle, const CUgraphNode* dependencies,
                                   const CUgraphEdgeData* edges, std::size_t count,
                                   CUstreamCaptureMode mode) {
  const auto origin = stream_to_begin(handle, mode);
  const auto target = find_graph(graph_handle);
  require(!target->being_captured, "another capture is adding to the graph", CUDA_ERROR_ILLEGAL_STATE);
  frontier first;
  add_to_frontier(first, *target, dependencies, edges, count);
  begin(*origin, mode, target, false);
  origin->captured = std::move(first);
}

void stream_end_capture(CUstream handle, CUgraph* result) {
  const auto origin = find_stream(handle);
  const std::shared_ptr<capture> open = origin->capturing;
  set_if_given(result, nullptr);
  require(open != nullptr, "the stream is not capturing", CUDA_ERROR_ILLEGAL_STATE);
  if (open->members.front() != origin.get()) {
    invalidate(*open, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began in another stream");
  }
  const bool right_thread = open->mode == CU_STREAM_CAPTURE_MODE_RELAXED || open->thread == this_thread().id;
  const bool joined = is_joined(*open);
  CUgraph captured = open->target->handle();
  end(open, right_thread && joined && !open->invalidated && result != nullptr);
  require(right_thread, "the capture began on another thread", CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
  require(!open->invalidated, "an earlier error invalidated the capture",
          CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  require(joined, "a stream has not rejoined the origin", CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  set_if_given(result, captured);
}

void stream_is_capturing(CUstream handle, CUstreamCaptureStatus* status) {
  given(status) = status_of(*find_stream(handle));
}

void stream_get_capture_info(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* target,
                             const CUgraphNode** dependencies, const CUgraphEdgeData** edges,
                             std::size_t* count) {
  const auto asked = find_stream(handle);
  require(edges == nullptr || dependencies != nullptr, "edge data needs the dependencies");
  given(status) = status_of(*asked);
  if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
  const frontier& current = asked->captured;
  require(dependencies == nullptr || edges != nullptr ||
              std::all_of(current.edges.begin(), current.edges.end(), is_plain),
          "an edge has data, which the caller did not ask for", CUDA_ERROR_LOSSY_QUERY);
  set_if_given(id, asked->capturing->id);
  set_if_given(target, asked->capturing->target->handle());
  set_if_given(dependencies, current.nodes.data());
  set_if_given(edges, current.edges.data());
  set_if_given(count, current.nodes.size());
}

void stream_update_capture_dependencies(CUstream handle, CUgraphNode* dependencies,
                                        const CUgraphEdgeData* edges, std::size_t count, unsigned flags) {
  const auto target = stream_for_work(handle);
  require(flags <= CU_STREAM_SET_CAPTURE_DEPENDENCIES, "unknown flags");
  require(target->capturing != nullptr, "the stream is not capturing", CUDA_ERROR_ILLEGAL_STATE);
  frontier updated = flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES ? frontier{} : target->captured;
  add_to_frontier(updated, *target->capturing->target, dependencies, edges, count);
  target->captured = std::move(updated);
}

void thread_exchange_stream_capture_mode(CUstreamCaptureMode* mode) {
  check_mode(given(mode));
  std::swap(*mode, this_thread().capture_mode);
}

}  // namespace api
}  // namespace medusa::emulator
