#include "restore/graphs/executable_graphs.hpp"

#include <algorithm>

#include "restore/graphs/node_launcher.hpp"
#include "restore/reporting/timeline.hpp"
#include "support/heap.hpp"
#include "support/scope_exit.hpp"
#include "support/text.hpp"
#include "support/thread.hpp"

namespace medusa {
namespace {

// The driver allocates host memory for every node, and this many use up one extension of the heap.
constexpr std::uint64_t nodes_per_heap_extension = 4096;
// The driver serves one thread at a time. If the program restores stages or asks for unbuilt graphs with
// shorter pauses than this, building in the background would only hold it up. So the background thread stands
// back.
constexpr std::chrono::microseconds least_pause(50);
constexpr std::chrono::milliseconds time_to_stand_back(1);
// Stages may come one by one, so the background thread keeps the builder's caches this long for the next.
constexpr std::chrono::seconds wait_for_another_stage(1);

// Returns a bit for each device that the stage's graphs may use.
std::uint64_t devices_used_by(const stage_record& record) {
  std::uint64_t devices = 0;
  const auto add = [&](std::uint32_t device) { devices |= std::uint64_t{1} << device % limits::devices; };
  add(record.device);
  for (const kernel_record& kernel : record.kernels) add(kernel.device);
  for (const allocation_record& one : record.dependencies) {
    if (one.key.group.kind == memory_kind::device) add(one.key.group.device);
  }
  return devices;
}

// Returns a copy of the stage's handles, with another record.
std::shared_ptr<restored_stage> with_handles_of(const restored_stage& stage, stage_record record) {
  return std::make_shared<restored_stage>(restored_stage{.record = std::move(record),
                                                         .contexts = stage.contexts,
                                                         .kernels = stage.kernels,
                                                         .globals = stage.globals,
                                                         .events = stage.events,
                                                         .process = stage.process});
}

}  // namespace

// Holds the turn for one of the program's threads.
class executable_graphs::builder_turn {
 public:
  explicit builder_turn(executable_graphs& owner) : owner_(owner) {
    std::unique_lock lock(owner_.mutex_);
    ++owner_.waiting_for_turn_;
    owner_.turn_is_free_.wait(lock, [&] { return !owner_.turn_is_taken_; });
    --owner_.waiting_for_turn_;
    owner_.turn_is_taken_ = true;
  }
  ~builder_turn() {
    const std::lock_guard lock(owner_.mutex_);
    owner_.turn_is_taken_ = false;
    owner_.last_call_ = std::chrono::steady_clock::now();
    owner_.turn_is_free_.notify_all();
  }
  builder_turn(const builder_turn&) = delete;
  builder_turn& operator=(const builder_turn&) = delete;

 private:
  executable_graphs& owner_;
};

void executable_graphs::add(prepared_stage& prepared, std::vector<collective_graph> issued) {
  const stage_record& record = prepared.stage->record;
  if (!record.values.empty()) values_.add_stage(*prepared.stage);

  const std::lock_guard lock(mutex_);
  // The builder belongs to the turn, but nothing reads through it before the first graph is added.
  if (prepared.reader && graphs_.empty() && !turn_is_taken_) builder_.use(std::move(*prepared.reader));
  kept_stage& stage = stages_.emplace_back(kept_stage{prepared.stage->contexts.at(record.device),
                                                      record.device, prepared.record_id, prepared.stage});
  events_.insert(prepared.stage->events.begin(), prepared.stage->events.end());
  std::uint64_t unbuilt_nodes = 0;
  auto next_issued = issued.begin();
  for (std::size_t i = 0; i < record.graphs.size(); ++i) {
    saved_graph& added = graphs_.emplace_back(saved_graph{&stage, &record.graphs[i]});
    by_key_[added.entry->key] = &added;
    if (added.entry->has_collectives) {
      added.partial = std::move(next_issued->partial);
      with_collectives_.emplace_back(&added, std::move(next_issued->communicators));
      ++next_issued;
    } else if (i < prepared.graphs.size()) {
      added.decoded = &prepared.graphs[i];
    }
    queue_.push_back(&added);
    ++stage.unbuilt_graphs;
    unbuilt_nodes += added.entry->nodes;
  }
  if (!prepared.graphs.empty()) decoded_.push_back(std::move(prepared.graphs));
  if (unbuilt_nodes != 0) reserve_.add(stage.context, stage.device, graph_bytes(unbuilt_nodes));
  last_call_ = std::chrono::steady_clock::now();
  if (!queue_.empty()) start_background_thread();
}

// ---- Building

void executable_graphs::stop_reserving_for(const saved_graph& one) {
  reserve_.remove(one.stage->context, graph_bytes(one.entry->nodes));
  --one.stage->unbuilt_graphs;
}

CUgraphExec executable_graphs::build(saved_graph& wanted) {
  medusa::graph* const decoded = std::exchange(wanted.decoded, nullptr);
  if (wanted.exec != nullptr || wanted.is_withdrawn) return wanted.exec;
  const timeline_span span("build graph", wanted.entry->key);
  CUgraphExec exec = nullptr;
  // Reserved memory is freed before a build only if the build needs it, since others could take it first.
  while (exec == nullptr) {
    try {
      const restored_stage& stage = *wanted.stage->contents;
      exec = wanted.partial ? builder_.finish(stage, *wanted.entry, *wanted.partial)
                            : builder_.build(stage, *wanted.entry, decoded);
    } catch (const driver_error& failure) {
      if (failure.status() != CUDA_ERROR_OUT_OF_MEMORY || !reserve_.free_one_block(wanted.stage->context))
        throw;
    }
  }
  wanted.partial.reset();
  stop_reserving_for(wanted);
  const std::lock_guard lock(mutex_);
  return wanted.exec = exec;
}

void executable_graphs::try_to_build(saved_graph& wanted) {
  try {
    build(wanted);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): asking for the graph tries again
  }
}

executable_graphs::saved_graph* executable_graphs::take_queued() {
  if (queue_.empty()) return nullptr;
  saved_graph* const first = queue_.front();
  queue_.pop_front();
  return first;
}

// The turn is given up after each graph, so that another thread can get the graph that it is waiting for.
void executable_graphs::build_queued() {
  while (true) {
    const builder_turn turn(*this);
    std::unique_lock lock(mutex_);
    saved_graph* const next = take_queued();
    lock.unlock();
    if (next == nullptr) return;
    try_to_build(*next);
  }
}

// ---- What the program asks for

executable_graphs::saved_graph* executable_graphs::find(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? nullptr : found->second;
}

CUgraphExec executable_graphs::exec_of(saved_graph& wanted) {
  if (const std::lock_guard lock(mutex_); wanted.exec != nullptr) return wanted.exec;
  const timeline_span span("wait for graph", wanted.entry->key);
  const builder_turn turn(*this);
  return build(wanted);
}

CUgraphExec executable_graphs::graph(const std::string& key) {
  saved_graph* const wanted = find(key);
  return wanted == nullptr ? nullptr : exec_of(*wanted);
}

bool executable_graphs::launch(const std::string& key, CUstream stream) {
  saved_graph* const wanted = find(key);
  if (wanted == nullptr) return false;
  std::optional<context_scope> scope;  // the default streams are those of the current context
  if (current_context() != wanted->stage->context) scope.emplace(wanted->stage->context);
  CUgraphExec exec = nullptr;
  try {
    exec = exec_of(*wanted);
  } catch (const driver_error& failure) {
    // The other ranks launch the graph, and NCCL cannot pair a captured call with an eager one.
    if (wanted->entry->has_collectives) throw;
    return launch_unbuilt(*wanted, stream, failure.what());
  }
  if (exec != nullptr) MEDUSA_CUDA(cuGraphLaunch, exec, stream);
  return exec != nullptr;
}

bool executable_graphs::launch_unbuilt(const saved_graph& wanted, CUstream stream, const char* cause) {
  std::optional<builder_turn> turn(std::in_place, *this);
  if (wanted.is_withdrawn) return false;
  if (!std::exchange(has_logged_nodes_, true)) {
    log_line(
        fmt::format("graph {} cannot be built: {}. Until it can, each launch issues its nodes one by one, "
                    "which gives the same results more slowly. Further such graphs are not logged.",
                    in_quotes(wanted.entry->key), cause));
  }
  const std::shared_ptr<const restored_stage> stage = with_record(*wanted.stage);
  medusa::graph model = builder_.decode(*stage, *wanted.entry);
  turn.reset();  // a launch can block until the GPU has caught up
  launch_nodes(model, *stage, devices_, memory_, stream);
  return true;
}

CUgraph executable_graphs::copy(const std::string& key) {
  const builder_turn turn(*this);
  const saved_graph* const wanted = find(key);
  if (wanted == nullptr) return nullptr;
  if (wanted->entry->has_collectives) fail("it has NCCL calls, which cannot be copied");
  // If the record has been dropped, no background thread will come to drop the caches that this fills.
  const scope_exit tidy([&] {
    if (wanted->stage->devices_of_dropped_record) builder_.drop_all_caches();
  });
  return builder_.copy(*with_record(*wanted->stage), *wanted->entry);
}

// ---- Withdrawing

void executable_graphs::withdraw_if(const std::function<bool(const kept_stage&)>& is_gone) {
  const std::lock_guard lock(mutex_);
  std::set<const kept_stage*> gone;
  for (const kept_stage& stage : stages_) {
    if (is_gone(stage)) gone.insert(&stage);
  }
  std::erase_if(by_key_, [&](const auto& keyed) {
    saved_graph& one = *keyed.second;
    one.is_withdrawn = gone.contains(one.stage);
    if (one.is_withdrawn && one.exec == nullptr) stop_reserving_for(one);
    return one.is_withdrawn;
  });
}

void executable_graphs::withdraw_last_stage() {
  const builder_turn turn(*this);
  withdraw_if([&](const kept_stage& stage) { return &stage == &stages_.back(); });
  values_.withdraw(stages_.back().contents->record);
}

void executable_graphs::withdraw_users_of(CUevent event) {
  if (const std::lock_guard lock(mutex_); events_.erase(event) == 0) return;
  const builder_turn turn(*this);
  builder_.drop_builder_graphs();
  withdraw_if(
      [&](const kept_stage& stage) { return std::ranges::count(stage.contents->events, event) != 0; });
}

void executable_graphs::destroy_graphs_of(ncclComm_t communicator) {
  const builder_turn turn(*this);
  const std::lock_guard lock(mutex_);
  std::erase_if(with_collectives_, [&](const auto& using_nccl) {
    const auto& [one, communicators] = using_nccl;
    if (!communicators.contains(communicator)) return false;
    if (one->exec == nullptr && !one->is_withdrawn) stop_reserving_for(*one);
    if (one->exec != nullptr) destroy_executable(one->exec);
    one->partial.reset();
    one->exec = nullptr;
    if (!std::exchange(one->is_withdrawn, true)) by_key_.erase(one->entry->key);
    return true;
  });
}

void executable_graphs::while_idle(const std::function<std::optional<std::uint32_t>()>& call) {
  const builder_turn turn(*this);
  builder_.drop_builder_graphs();
  const std::optional<std::uint32_t> device = call();
  if (!device) return;
  withdraw_if([&](const kept_stage& stage) {
    const std::optional<std::uint64_t>& known = stage.devices_of_dropped_record;
    return ((known ? *known : devices_used_by(stage.contents->record)) >> *device % limits::devices & 1) != 0;
  });
  const std::lock_guard lock(mutex_);
  std::erase_if(with_collectives_, [&](const auto& one) { return one.first->stage->device == *device; });
}

// ---- Host memory

void executable_graphs::release_host_memory() {
  values_.drop_unused();
  const std::lock_guard lock(mutex_);
  is_ready_ = true;
  stages_before_ready_ = stages_.size();
  start_background_thread();
}

std::shared_ptr<const restored_stage> executable_graphs::with_record(const kept_stage& stage) const {
  if (!stage.devices_of_dropped_record) return stage.contents;
  return with_handles_of(*stage.contents, get_stage(chunks_, stage.record_id));
}

// A stage with a graph that could not be built keeps its record, since each launch of that graph needs it.
void executable_graphs::drop_records(std::size_t stages) {
  for (std::size_t number = 0; number < stages; ++number) {
    std::unique_lock lock(mutex_);
    kept_stage& stage = stages_[number];
    lock.unlock();
    if (stage.unbuilt_graphs != 0 || stage.devices_of_dropped_record) continue;
    const std::uint64_t devices = devices_used_by(stage.contents->record);
    // Moving the list of graphs keeps the pointers to its entries valid.
    stage.contents = with_handles_of(*stage.contents, {.graphs = std::move(stage.contents->record.graphs)});
    stage.devices_of_dropped_record = devices;
  }
}

// Every graph that pointed into `decoded_` has been through `build`, since the queue is empty.
void executable_graphs::tidy_up(std::unique_lock<std::mutex>& lock) {
  auto decoded = std::exchange(decoded_, {});
  const bool is_ready = is_ready_;
  const std::size_t stages = stages_before_ready_;
  with_background_turn(lock, [&] {
    decoded.clear();
    if (!is_ready) return builder_.drop_builder_graphs();
    builder_.drop_all_caches();
    drop_records(stages);
    trim_heap();
    mark_timeline("host memory released");
  });
}

// ---- The background thread

void executable_graphs::start_background_thread() {
  if (std::exchange(thread_is_idle_, false)) has_news_.notify_one();
  if (has_thread_ || is_stopping_) return;
  try {
    start_thread("medusa-build", [this] { run_in_background(); }).detach();
    has_thread_ = true;
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): each graph is built when asked for
  }
}

bool executable_graphs::program_is_busy() const {
  return turn_is_taken_ || waiting_for_turn_ != 0 ||
         std::chrono::steady_clock::now() - last_call_ < least_pause;
}

// The turn must be free.
void executable_graphs::with_background_turn(std::unique_lock<std::mutex>& lock,
                                             const std::function<void()>& work) {
  turn_is_taken_ = true;
  lock.unlock();
  const scope_exit give_up_turn([&] {
    lock.lock();
    turn_is_taken_ = false;
    turn_is_free_.notify_all();
  });
  work();
}

void executable_graphs::run_in_background() {
  relax_capture_mode_for_good();
  std::uint64_t nodes_since_extension = nodes_per_heap_extension;
  std::unique_lock lock(mutex_);
  const scope_exit announce_end([&] {
    has_thread_ = false;
    thread_has_ended_.notify_all();
  });
  while (!is_stopping_) {
    if (queue_.empty() && !is_ready_) {
      thread_is_idle_ = true;
      const auto has_news = [&] { return is_stopping_ || !thread_is_idle_; };
      if (has_news_.wait_for(lock, wait_for_another_stage, has_news)) continue;
    }
    if (program_is_busy()) {
      has_news_.wait_for(lock, time_to_stand_back);
    } else if (queue_.empty()) {
      const bool was_ready = is_ready_;
      tidy_up(lock);
      if (queue_.empty() && is_ready_ == was_ready) return;
    } else if (queue_.front()->exec != nullptr) {
      queue_.pop_front();
    } else if (nodes_since_extension >= nodes_per_heap_extension) {
      lock.unlock();
      extend_thread_heap();
      nodes_since_extension = 0;
      lock.lock();
    } else {
      saved_graph& next = *take_queued();
      nodes_since_extension += next.entry->nodes;
      with_background_turn(lock, [&] { try_to_build(next); });
    }
  }
}

void executable_graphs::stop() {
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  has_news_.notify_one();
  thread_has_ended_.wait(lock, [&] { return !has_thread_; });
}

}  // namespace medusa
