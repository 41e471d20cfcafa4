#include "emulator/nccl/launch.hpp"

#include <algorithm>

namespace medusa::emulator::nccl {
namespace {

struct capture_position {
  cuuint64_t id = 0;
  CUgraph graph = nullptr;  // null if the stream is not capturing
  std::vector<CUgraphNode> last_nodes;
};

capture_position position_of(CUstream stream) {
  capture_position position;
  CUstreamCaptureStatus status{};
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  driver().capture_info(stream, &status, &position.id, &position.graph, &nodes, &edges, &count);
  require(status != CU_STREAM_CAPTURE_STATUS_INVALIDATED, cause::cuda, "the stream's capture is invalid");
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) return {};
  position.last_nodes.assign(nodes, nodes + count);
  return position;
}

bool is_captured(const call& made) {
  const driver_scope scope(made.owner->context);
  return position_of(made.stream).graph != nullptr;
}

void connect(const std::vector<call>& calls) {
  std::vector<std::pair<mesh*, link>> missing;
  for (const call& made : calls) {
    for (const link& needed : links_of(made)) {
      if (made.owner->peers->socket(needed, direction::out) >= 0) continue;
      require(
          !is_captured(made), cause::usage,
          "this call needs a new connection, which cannot be made under capture. First make one collective, "
          "and one send for each direction of each pair, outside any capture.");
      missing.emplace_back(made.owner->peers.get(), needed);
    }
  }
  try {
    for (const auto& [peers, needed] : missing) peers->open(needed);
    for (const auto& [peers, needed] : missing) peers->await(needed);
  } catch (const failure& error) {
    for (const auto& [peers, needed] : missing) peers->close(error.why());
    throw;
  }
}

// As in NCCL, an empty collective does nothing, and one among one rank is a copy or nothing.
bool is_done_alone(const call& made) {
  if (!made.is_collective() || (made.count != 0 && made.owner->peers->size() > 1)) return false;
  if (made.count == 0 || made.input == made.output) return true;
  const driver_scope scope(made.owner->context);
  driver().copy(reinterpret_cast<CUdeviceptr>(made.output), reinterpret_cast<CUdeviceptr>(made.input),
                made.piece_bytes(), made.stream);
  return true;
}

void order_streams(CUstream earlier, CUstream later) {
  owned_event event;
  driver().create_event(&event.handle, CU_EVENT_DISABLE_TIMING);
  driver().record_event(event.handle, earlier);
  driver().wait_for_event(later, event.handle, CU_EVENT_WAIT_DEFAULT);
}

void launch_copy(CUfunction kernel, staged_buffer copied, CUstream stream) {
  CUdeviceptr view = copied.area->view.handle;
  void* arguments[] = {&view, &copied.owner, &copied.buffer, &copied.offset, &copied.size};
  driver().launch_kernel(kernel, 1, 1, 1, 32, 1, 1, 0, stream, arguments, nullptr);
}

void enqueue(exchange& work, CUstream stream) {
  for (const staged_buffer& input : work.inputs) launch_copy(input.owner->pack, input, stream);
  driver().launch_host_function(stream, [](void* data) { static_cast<exchange*>(data)->run(); }, &work);
  for (const staged_buffer& output : work.outputs) launch_copy(output.owner->unpack, output, stream);
}

void enqueue_eagerly(exchange& work, const std::vector<communicator*>& owners, CUstream stream) {
  for (const communicator* owner : owners)
    driver().wait_for_event(stream, owner->resources->order.handle, CU_EVENT_WAIT_DEFAULT);
  enqueue(work, stream);
  for (const communicator* owner : owners) driver().record_event(owner->resources->order.handle, stream);
}

// The graph, and each executable graph made from it, keeps the exchange.
void give_to_graph(const std::shared_ptr<exchange>& work, CUgraph graph) {
  using reference = std::shared_ptr<exchange>;
  const CUhostFn retire = [](void* data) {
    const std::unique_ptr<reference> held(static_cast<reference*>(data));
    (*held)->retired = true;
  };
  auto held = std::make_unique<reference>(work);
  CUuserObject object = nullptr;
  driver().create_user_object(&object, held.get(), retire, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  [[maybe_unused]] const reference* now_the_objects = held.release();
  work->captured = true;
  try {
    driver().graph_retain_user_object(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  } catch (const failure&) {
    driver().release_user_object.unchecked(object, 1);
    throw;
  }
}

// NCCL's shape: a capture's first call adds a root that waits for the communicator's event, and each call
// follows the one before and adds a record of that event, which nothing in the stream depends on.
void enqueue_in_capture(exchange& work, const std::vector<communicator*>& owners, CUstream stream,
                        const capture_position& position) {
  for (const communicator* owner : owners) {
    std::vector<CUgraphNode>& last_work = owner->resources->captures[position.id].last_work;
    if (last_work.empty()) {
      CUgraphNode wait = nullptr;
      driver().add_wait_node(&wait, position.graph, nullptr, 0, owner->resources->order.handle);
      last_work = {wait};
    }
    driver().update_capture_dependencies(stream, last_work.data(), nullptr, last_work.size(),
                                         CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
  }
  enqueue(work, stream);
  for (const communicator* owner : owners) {
    capture_state& state = owner->resources->captures[position.id];
    state.last_work = position_of(stream).last_nodes;
    std::vector<CUgraphNode> after = state.last_work;
    if (state.last_record != nullptr) after.push_back(state.last_record);
    driver().add_record_node(&state.last_record, position.graph, after.data(), after.size(),
                             owner->resources->order.handle);
  }
}

std::vector<CUstream> other_streams(const std::vector<call>& calls, cuuint64_t capture_id) {
  std::vector<CUstream> others;
  for (const call& made : calls) {
    if (made.stream == calls.front().stream || std::count(others.begin(), others.end(), made.stream) != 0)
      continue;
    require(position_of(made.stream).id == capture_id, cause::usage,
            "a group's streams must all be in one capture, or all in none");
    others.push_back(made.stream);
  }
  return others;
}

// The calls run together in the first one's stream, which the others join and then follow.
void launch_in_context(const std::vector<call>& calls) {
  const std::vector<communicator*> owners = communicators_of(calls);
  std::vector<std::unique_lock<std::mutex>> locks;
  for (communicator* owner : owners) {
    locks.emplace_back(owner->mutex);
    owner->check();
  }
  const driver_scope scope(owners.front()->context);
  CUstream stream = calls.front().stream;
  const capture_position position = position_of(stream);
  const std::vector<CUstream> others = other_streams(calls, position.id);
  const auto work = std::make_shared<exchange>(calls);
  for (const communicator* owner : owners) {
    std::erase_if(owner->resources->exchanges, [](const auto& one) { return one->retired.load(); });
    owner->resources->exchanges.push_back(work);
  }
  for (CUstream other : others) order_streams(other, stream);
  if (position.graph != nullptr) {
    give_to_graph(work, position.graph);
    enqueue_in_capture(*work, owners, stream, position);
  } else {
    enqueue_eagerly(*work, owners, stream);
  }
  for (CUstream other : others) order_streams(stream, other);
}

}  // namespace

void launch(std::vector<call> calls) {
  for (const call& made : calls) made.owner->check();
  std::erase_if(calls, is_done_alone);
  connect(calls);
  std::map<CUcontext, std::vector<call>> by_context;
  for (const call& made : calls) by_context[made.owner->context].push_back(made);
  try {
    for (const auto& [context, own] : by_context) launch_in_context(own);
  } catch (const failure&) {
    // A peer's end can fault the stream before the launch is complete, and is then the cause to report.
    for (const call& made : calls) made.owner->check();
    throw;
  }
}

}  // namespace medusa::emulator::nccl
