#include "emulator/driver/stream.hpp"

#include <algorithm>
#include <ctime>

#include "emulator/driver/capture.hpp"
#include "emulator/driver/device.hpp"
#include "emulator/driver/interprocess_event.hpp"

namespace medusa::emulator {
namespace {

condition progress;

double now_in_milliseconds() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) * 1e3 + static_cast<double>(time.tv_nsec) / 1e6;
}

void run_next(stream& self) {
  operation& next = self.queue.front();
  for (const shared_milestone& earlier : next.after) wait_for(earlier);
  if (next.body) next.body();
  const shared_milestone done = next.done;
  self.queue.pop_front();
  if (self.queue.empty()) std::erase(self.owner->busy_streams, self.shared_from_this());
  done->reach();
}

void serve(std::shared_ptr<stream>& self) {
  const driver_lock lock;
  while (!self->retired || !self->queue.empty()) {
    if (self->queue.empty()) {
      self->has_work.wait();
    } else {
      run_next(*self);
    }
  }
  self->has_thread = false;
  self.reset();
}

// The legacy stream and the blocking streams of its context wait for each other.
std::vector<shared_milestone> implicit_dependencies(const stream& self) {
  std::vector<shared_milestone> result;
  if (!self.is_blocking()) return result;
  for (const auto& other : self.owner->busy_streams) {
    if (other.get() != &self && other->is_blocking() && (self.is_legacy() || other->is_legacy())) {
      result.push_back(other->last);
    }
  }
  return result;
}

std::shared_ptr<stream> per_thread_stream(const std::shared_ptr<context>& current) {
  for (CUstream handle : this_thread().own_streams) {
    auto own = find_if_live<stream>(handle);
    if (own && own->owner == current) return own;
  }
  auto created = create<stream>(current);
  created->implicit = true;
  this_thread().own_streams.push_back(created->handle());
  return created;
}

// For calls that ask about progress, which a capturing stream does not make.
std::shared_ptr<stream> stream_to_observe(CUstream handle) {
  auto found = stream_for_work(handle);
  refuse_if_capturing(*found);
  refuse_if_unsafe();
  return found;
}

std::shared_ptr<event> event_to_observe(CUevent handle) {
  auto found = find<event>(handle);
  found->owner->check();
  found->check();
  if (found->recorded_in) refuse_captured_event(*found);
  refuse_if_unsafe();
  return found;
}

}  // namespace

void milestone::reach() {
  reached = true;
  milliseconds = now_in_milliseconds();
  if (when_reached) std::exchange(when_reached, nullptr)();
  progress.notify();
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the caller's pointer can change during the wait.
void wait_for(shared_milestone awaited) {
  while (awaited && !awaited->reached) progress.wait();
}

void frontier::add(CUgraphNode node, const CUgraphEdgeData& data) {
  if (std::find(nodes.begin(), nodes.end(), node) != nodes.end()) return;
  nodes.push_back(node);
  edges.push_back(data);
}

void execute(const work& queued, context& runner) {
  // A free still happens, because pooled memory outlives the context.
  if (runner.stopped && queued.type != CU_GRAPH_NODE_TYPE_MEM_FREE) return;
  CUresult status = CUDA_ERROR_UNKNOWN;
  std::string reason;
  try {
    const driver_unlock unlocked;
    queued.run(runner);
    return;
  } catch (const failure& error) {
    status = error.status();
    reason = error.what();
  } catch (const std::exception& error) {
    reason = error.what();
  }
  if (runner.stopped.exchange(true)) return;
  runner.fault = status;
  report(std::string(status_name(status)) + ": " + reason);
}

void stream::submit(shared_work submitted) {
  if (capturing) return capture_work(*this, std::move(submitted));
  enqueue([this, queued = std::move(submitted)] { execute(*queued, *owner); });
}

shared_milestone stream::enqueue(std::function<void()> body, shared_milestone after) {
  owner->check();
  if (!has_thread) {
    start_driver_thread([self = shared_from_this()]() mutable { serve(self); });
    has_thread = true;
  }
  operation added{implicit_dependencies(*this), std::move(body), std::make_shared<milestone>()};
  if (after) added.after.push_back(std::move(after));
  if (queue.empty()) owner->busy_streams.push_back(shared_from_this());
  last = added.done;
  queue.push_back(std::move(added));
  has_work.notify();
  return last;
}

void stream::synchronize() {
  std::vector<shared_milestone> pending = implicit_dependencies(*this);
  if (!is_legacy()) pending.clear();
  pending.push_back(last);
  for (const shared_milestone& one : pending) wait_for(one);
  owner->check();
}

void stream::on_retire() {
  if (capturing) abandon_capture(*this);
  retired = true;
  has_work.notify();
}

std::shared_ptr<stream> find_stream(CUstream handle) {
  if (handle == nullptr) handle = this_thread().per_thread_call ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  if (handle == CU_STREAM_LEGACY) return current_context()->legacy_stream;
  if (handle == CU_STREAM_PER_THREAD) return per_thread_stream(current_context());
  return find<stream>(handle);
}

std::shared_ptr<stream> stream_for_work(CUstream handle) {
  std::shared_ptr<stream> found = find_stream(handle);
  found->owner->check();
  check_capture_allows_work(*found);
  return found;
}

void event::record(const shared_milestone& when) {
  recorded = when;
  recorded_in.reset();
  if (shared) shared->record(when);
}

shared_milestone event::newest_record() const { return shared ? shared->newest_record() : recorded; }

void event::check() const {
  if (shared) shared->check();
}

void event::on_retire() {
  if (shared) shared->note_destroyed();
}

void record_event(event& recorded, stream& recorder) {
  recorded.check();
  recorded.captured = recorder.captured;
  if (!recorder.capturing) return recorded.record(recorder.enqueue(nullptr));
  recorded.recorded = nullptr;
  recorded.recorded_in = recorder.capturing;
}

void wait_until_idle(context& busy) {
  std::vector<shared_milestone> pending;
  pending.reserve(busy.busy_streams.size());
  for (const auto& one : busy.busy_streams) pending.push_back(one->last);
  for (const shared_milestone& one : pending) wait_for(one);
}

shared_work make_host_call(CUhostFn function, void* data) {
  require(function != nullptr, "the function is null");
  auto call = std::make_shared<host_work>();
  call->callback = {function, data};
  return call;
}

namespace api {

void stream_create_with_priority(CUstream* handle, unsigned flags, int priority) {
  const auto current = current_context();
  CUstream& result = given(handle);
  require(flags <= CU_STREAM_NON_BLOCKING, "unknown flags");
  const auto created = create<stream>(current);
  created->flags = flags;
  created->priority = std::clamp(priority, greatest_stream_priority, 0);
  result = created->handle();
}

void stream_create(CUstream* handle, unsigned flags) { stream_create_with_priority(handle, flags, 0); }
void stream_destroy(CUstream handle) { retire(find<stream>(handle)->id); }
void stream_get_priority(CUstream handle, int* priority) { given(priority) = find_stream(handle)->priority; }
void stream_get_flags(CUstream handle, unsigned* flags) { given(flags) = find_stream(handle)->flags; }
void stream_get_id(CUstream handle, unsigned long long* id) { given(id) = find_stream(handle)->id; }
void stream_get_device(CUstream handle, CUdevice* device) {
  given(device) = find_stream(handle)->owner->device;
}
void stream_synchronize(CUstream handle) { stream_to_observe(handle)->synchronize(); }

void stream_get_ctx(CUstream handle, CUcontext* owner, CUgreenCtx* green) {
  given(owner) = find_stream(handle)->owner->handle();
  set_if_given(green, nullptr);
}

void stream_query(CUstream handle) {
  const auto found = stream_to_observe(handle);
  const bool idle = found->queue.empty() && (!found->is_legacy() || implicit_dependencies(*found).empty());
  require(idle, "the stream has work", CUDA_ERROR_NOT_READY);
}

void stream_wait_event(CUstream handle, CUevent event_handle, unsigned flags) {
  const auto waiter = stream_for_work(handle);
  const auto awaited = find<event>(event_handle);
  require(flags <= CU_EVENT_WAIT_EXTERNAL, "unknown flags");
  awaited->check();
  if (flags == CU_EVENT_WAIT_EXTERNAL) {
    require(waiter->capturing != nullptr, "an external wait needs a capture", CUDA_ERROR_ILLEGAL_STATE);
    waiter->submit(std::make_shared<event_work>(CU_GRAPH_NODE_TYPE_WAIT_EVENT, event_handle));
  } else if (waiter->capturing || awaited->recorded_in) {
    capture_wait(*waiter, *awaited);
  } else if (const shared_milestone recorded = awaited->newest_record(); recorded && !recorded->reached) {
    waiter->enqueue(nullptr, recorded);
  }
}

void launch_host_func(CUstream handle, CUhostFn function, void* data) {
  stream_for_work(handle)->submit(make_host_call(function, data));
}

void stream_add_callback(CUstream handle, CUstreamCallback callback, void* data, unsigned flags) {
  const auto target = stream_for_work(handle);
  require(callback != nullptr && flags == 0, "the callback is null, or the flags are not 0");
  refuse_if_capturing(*target);
  target->enqueue([=, runner = target->owner] {
    const CUresult status = runner->fault;
    const driver_unlock unlocked;
    callback(handle, status, data);
  });
}

void event_create(CUevent* handle, unsigned flags) {
  const auto current = current_context();
  CUevent& result = given(handle);
  require(flags < 2 * CU_EVENT_INTERPROCESS, "unknown flags");
  require((flags & CU_EVENT_INTERPROCESS) == 0 || (flags & CU_EVENT_DISABLE_TIMING) != 0,
          "an interprocess event cannot have timing");
  const auto shared =
      (flags & CU_EVENT_INTERPROCESS) != 0 ? std::make_shared<interprocess_event>(current->device) : nullptr;
  const auto created = create<event>(current);
  created->flags = flags;
  created->shared = shared;
  result = created->handle();
}

void event_destroy(CUevent handle) { retire(find<event>(handle)->id); }

void event_record_with_flags(CUevent handle, CUstream stream_handle, unsigned flags) {
  const auto recorder = stream_for_work(stream_handle);
  const auto recorded = find<event>(handle);
  require(flags <= CU_EVENT_RECORD_EXTERNAL, "unknown flags");
  require(recorded->owner == recorder->owner, "the event is another context's", CUDA_ERROR_INVALID_HANDLE);
  if (flags == CU_EVENT_RECORD_DEFAULT) return record_event(*recorded, *recorder);
  require(recorder->capturing != nullptr, "an external record needs a capture", CUDA_ERROR_ILLEGAL_STATE);
  recorder->submit(std::make_shared<event_work>(CU_GRAPH_NODE_TYPE_EVENT_RECORD, handle));
}

void event_record(CUevent handle, CUstream stream_handle) {
  event_record_with_flags(handle, stream_handle, 0);
}

void event_query(CUevent handle) {
  const shared_milestone recorded = event_to_observe(handle)->newest_record();
  require(!recorded || recorded->reached, "the event has not happened", CUDA_ERROR_NOT_READY);
}

void event_synchronize(CUevent handle) {
  const auto found = event_to_observe(handle);
  wait_for(found->newest_record());
  found->owner->check();
}

void event_elapsed_time(float* milliseconds, CUevent start, CUevent end) {
  const auto time_of = [](CUevent handle) {
    const auto found = event_to_observe(handle);
    require(found->recorded && (found->flags & CU_EVENT_DISABLE_TIMING) == 0,
            "the event has no timing, or was never recorded", CUDA_ERROR_INVALID_HANDLE);
    require(found->recorded->reached, "the event has not happened", CUDA_ERROR_NOT_READY);
    return found->recorded->milliseconds;
  };
  given(milliseconds) = static_cast<float>(time_of(end) - time_of(start));
}

}  // namespace api
}  // namespace medusa::emulator
