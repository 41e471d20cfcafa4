#include "restore/graph_library.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "restore/timeline.hpp"
#include "support/thread.hpp"

namespace medusa {
namespace {

// The driver allocates for every node. glibc extends the heap of any thread but the first by a page at a
// time, with a system call each, and keeps what it has once opened. So this opens 4 MiB in larger steps, and
// uses none of it.
void extend_thread_heap() {
  constexpr std::size_t step = 120 << 10;  // larger blocks would not come from the heap
  std::array<void* volatile, 35> blocks{};
  for (void* volatile& block : blocks) block = std::malloc(step);
  for (void* block : blocks) std::free(block);
}

constexpr std::uint64_t nodes_per_heap_extension = 4096;

CUcontext context_of(const restored_stage& stage) { return stage.contexts.at(stage.record.device); }

bool uses_device(const restored_stage& stage, std::uint32_t device) {
  const stage_record& record = stage.record;
  return record.device == device || std::ranges::count(record.kernels, device, &kernel_record::device) != 0 ||
         std::ranges::any_of(record.dependencies, [&](const allocation_record& one) {
           return one.key.group.kind == memory_kind::device && one.key.group.device == device;
         });
}

}  // namespace

class graph_library::builder_turn {
 public:
  explicit builder_turn(graph_library& library, bool in_background = false) : library_(library) {
    std::unique_lock lock(library_.mutex_);
    if (!in_background) ++library_.waiting_for_turn_;
    library_.changed_.wait(lock, [&] {
      return !library_.turn_is_taken_ && (!in_background || library_.waiting_for_turn_ == 0);
    });
    if (!in_background) --library_.waiting_for_turn_;
    library_.turn_is_taken_ = true;
  }
  ~builder_turn() {
    const std::lock_guard lock(library_.mutex_);
    library_.turn_is_taken_ = false;
    library_.changed_.notify_all();
  }
  builder_turn(const builder_turn&) = delete;
  builder_turn& operator=(const builder_turn&) = delete;

 private:
  graph_library& library_;
};

void graph_library::add(const std::shared_ptr<const restored_stage>& stage,
                        const std::vector<collective_exec>& built) {
  const std::lock_guard lock(mutex_);
  stages_.push_back(stage);
  events_.insert(stage->events.begin(), stage->events.end());
  for (std::size_t i = 0; i < stage->values.size(); ++i)
    values_[stage->record.values[i].key] = {stage.get(), stage->values[i]};
  for (std::size_t i = 0; i < built.size(); ++i) {
    const graph_entry& entry = stage->record.graphs[i];
    const auto& added = graphs_[entry.key] = std::make_shared<job>(job{stage, &entry, built[i].exec});
    if (built[i].exec != nullptr) {
      with_collectives_.emplace_back(added, built[i].communicators);
      continue;
    }
    added->is_queued = true;
    queue_.push_back(added);
    unbuilt_nodes_[context_of(*stage)] += entry.nodes;
  }
  changed_.notify_all();
  if (queue_.empty() || stopping_ || thread_.joinable()) return;
  try {
    thread_ = start_thread("medusa-build", [this] { run_in_background(); });
  } catch (const std::system_error&) {
    while (!queue_.empty()) finish_first();  // each graph is then built when it is asked for
  }
}

void graph_library::withdraw_if(const std::function<bool(const restored_stage&)>& is_gone) {
  const std::lock_guard lock(mutex_);
  std::erase_if(graphs_, [&](const auto& keyed) {
    job& one = *keyed.second;
    one.withdrawn = is_gone(*one.stage);
    if (one.withdrawn && one.exec == nullptr) unbuilt_nodes_[context_of(*one.stage)] -= one.entry->nodes;
    return one.withdrawn;
  });
}

void graph_library::withdraw(const restored_stage& stage) {
  const builder_turn turn(*this);
  withdraw_if([&](const restored_stage& one) { return &one == &stage; });
  const std::lock_guard lock(mutex_);
  std::erase_if(values_, [&](const auto& keyed) { return keyed.second.first == &stage; });
}

void graph_library::withdraw_users_of(CUevent event) {
  if (const std::lock_guard lock(mutex_); events_.erase(event) == 0) return;
  const builder_turn turn(*this);
  builder_.drop_builder_graphs();
  withdraw_if([&](const restored_stage& stage) { return std::ranges::count(stage.events, event) != 0; });
}

void graph_library::destroy_graphs_of(ncclComm_t communicator) {
  const builder_turn turn(*this);
  const std::lock_guard lock(mutex_);
  std::erase_if(with_collectives_, [&](const auto& using_nccl) {
    const auto& [one, communicators] = using_nccl;
    if (!communicators.contains(communicator)) return false;
    MEDUSA_CLEAN(cuGraphExecDestroy, one->exec);
    one->exec = nullptr;
    one->withdrawn = true;
    graphs_.erase(one->entry->key);
    return true;
  });
}

std::shared_ptr<graph_library::job> graph_library::find(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = graphs_.find(key);
  return found == graphs_.end() ? nullptr : found->second;
}

// Only the holder of the turn changes a job, and does so under the mutex.
CUgraphExec graph_library::build(job& wanted) {
  if (wanted.exec != nullptr || wanted.withdrawn) return wanted.exec;
  const timeline_span span("build graph", wanted.entry->key);
  CUgraphExec exec = builder_.build(*wanted.stage, *wanted.entry);
  const std::lock_guard lock(mutex_);
  unbuilt_nodes_[context_of(*wanted.stage)] -= wanted.entry->nodes;
  return wanted.exec = exec;
}

// Taking the turn for the very graph that the background thread is at would only hold that thread up.
void graph_library::wait_if_imminent(const job& wanted) {
  std::unique_lock lock(mutex_);
  const std::size_t place = !queue_.empty() && queue_.front()->exec != nullptr ? 1 : 0;
  if (place >= queue_.size() || queue_[place].get() != &wanted) return;
  changed_.wait(lock, [&] { return !wanted.is_queued || wanted.exec != nullptr || stopping_; });
}

CUgraphExec graph_library::graph(const std::string& key) {
  const std::shared_ptr<job> wanted = find(key);
  if (!wanted) return nullptr;
  if (const std::lock_guard lock(mutex_); wanted->exec != nullptr) return wanted->exec;
  const timeline_span span("wait for graph", key);
  wait_if_imminent(*wanted);
  if (const std::lock_guard lock(mutex_); wanted->exec != nullptr) return wanted->exec;
  const builder_turn turn(*this);
  return build(*wanted);
}

CUgraph graph_library::copy(const std::string& key) {
  const builder_turn turn(*this);
  const std::shared_ptr<job> wanted = find(key);
  if (!wanted) return nullptr;
  if (wanted->entry->has_collectives) fail("it has NCCL calls, which cannot be copied");
  return builder_.copy(*wanted->stage, *wanted->entry);
}

std::optional<std::string_view> graph_library::value(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = values_.find(key);
  return found == values_.end() ? std::nullopt : std::optional(found->second.second);
}

std::uint64_t graph_library::unbuilt_bytes(CUcontext context) const {
  const std::lock_guard lock(mutex_);
  const auto found = unbuilt_nodes_.find(context);
  return found == unbuilt_nodes_.end() ? 0 : graph_bytes(found->second);
}

void graph_library::while_idle(const std::function<std::optional<std::uint32_t>()>& call) {
  const builder_turn turn(*this);
  builder_.drop_builder_graphs();
  if (const std::optional<std::uint32_t> device = call()) {
    withdraw_if([&](const restored_stage& stage) { return uses_device(stage, *device); });
    const std::lock_guard lock(mutex_);
    std::erase_if(with_collectives_,
                  [&](const auto& one) { return one.first->stage->record.device == *device; });
  }
}

void graph_library::run_in_background() {
  bool holds_builder_graphs = false;
  std::uint64_t nodes_since_extension = nodes_per_heap_extension;
  while (true) {
    std::shared_ptr<job> next;
    {
      // Stages may come one by one, so the builder graphs are kept for a moment.
      std::unique_lock lock(mutex_);
      const auto has_news = [&] { return stopping_ || !queue_.empty(); };
      if (holds_builder_graphs) {
        changed_.wait_for(lock, std::chrono::seconds(1), has_news);
      } else {
        changed_.wait(lock, has_news);
      }
      if (stopping_) return;
      if (!queue_.empty()) next = queue_.front();
    }
    if (next) nodes_since_extension += next->entry->nodes;
    if (nodes_since_extension >= nodes_per_heap_extension) {
      extend_thread_heap();
      nodes_since_extension = 0;
    }
    const builder_turn turn(*this, true);
    try {
      if (next) build(*next);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): whoever asks for it tries again
    }
    if (!next) builder_.drop_builder_graphs();
    holds_builder_graphs = builder_.has_builder_graphs();
    const std::lock_guard lock(mutex_);
    if (next) finish_first();
  }
}

// The caller holds the mutex.
void graph_library::finish_first() {
  queue_.front()->is_queued = false;
  queue_.pop_front();
}

void graph_library::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  std::thread background = std::move(thread_);
  lock.unlock();
  if (background.joinable()) background.join();
}

}  // namespace medusa
