#include "restore/graphs/executable_graphs.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "restore/reporting/timeline.hpp"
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
// A program that calls again within the first of these does little else than wait for Medusa.
constexpr std::chrono::microseconds least_pause(50);
constexpr std::chrono::milliseconds time_to_stand_back(1);

CUcontext context_of(const restored_stage& stage) { return stage.contexts.at(stage.record.device); }

bool uses_device(const restored_stage& stage, std::uint32_t device) {
  const stage_record& record = stage.record;
  return record.device == device || std::ranges::count(record.kernels, device, &kernel_record::device) != 0 ||
         std::ranges::any_of(record.dependencies, [&](const allocation_record& one) {
           return one.key.group.kind == memory_kind::device && one.key.group.device == device;
         });
}

}  // namespace

class executable_graphs::builder_turn {
 public:
  explicit builder_turn(executable_graphs& library) : library_(library) {
    std::unique_lock lock(library_.mutex_);
    ++library_.waiting_for_turn_;
    library_.turn_is_free_.wait(lock, [&] { return !library_.turn_is_taken_; });
    --library_.waiting_for_turn_;
    library_.turn_is_taken_ = true;
  }
  ~builder_turn() {
    const std::lock_guard lock(library_.mutex_);
    library_.turn_is_taken_ = false;
    library_.last_call_ = std::chrono::steady_clock::now();
    library_.turn_is_free_.notify_all();
  }
  builder_turn(const builder_turn&) = delete;
  builder_turn& operator=(const builder_turn&) = delete;

 private:
  executable_graphs& library_;
};

void executable_graphs::add(const std::shared_ptr<const restored_stage>& stage,
                            const std::vector<collective_exec>& built, std::vector<medusa::graph> decoded,
                            std::optional<graph_reader> reader) {
  const std::lock_guard lock(mutex_);
  if (reader && jobs_.empty()) builder_.use(std::move(*reader));  // with no job, nothing is being read
  stages_.push_back(stage);
  events_.insert(stage->events.begin(), stage->events.end());
  for (std::size_t i = 0; i < stage->values.size(); ++i)
    values_[stage->record.values[i].key] = {stage.get(), stage->values[i]};
  for (std::size_t i = 0; i < stage->record.graphs.size(); ++i) {
    const graph_entry& entry = stage->record.graphs[i];
    job& added = jobs_.emplace_back(job{stage.get(), &entry, built.empty() ? nullptr : built[i].exec});
    graphs_[entry.key] = &added;
    if (added.exec != nullptr) {
      with_collectives_.emplace_back(&added, built[i].communicators);
      continue;
    }
    if (i < decoded.size()) added.decoded = &decoded[i];
    queue_.push_back(&added);
    unbuilt_nodes_[context_of(*stage)] += entry.nodes;
  }
  if (!decoded.empty()) decoded_.push_back(std::move(decoded));
  last_call_ = std::chrono::steady_clock::now();
  if (queue_.empty() || stopping_) return;
  if (std::exchange(background_is_idle_, false)) has_news_.notify_one();
  if (thread_.joinable()) return;
  try {
    thread_ = start_thread("medusa-build", [this] { run_in_background(); });
  } catch (const std::system_error&) {
    while (!queue_.empty()) finish_first();  // each graph is then built when it is asked for
  }
}

void executable_graphs::withdraw_if(const std::function<bool(const restored_stage&)>& is_gone) {
  const std::lock_guard lock(mutex_);
  std::erase_if(graphs_, [&](const auto& keyed) {
    job& one = *keyed.second;
    one.withdrawn = is_gone(*one.stage);
    if (one.withdrawn && one.exec == nullptr) unbuilt_nodes_[context_of(*one.stage)] -= one.entry->nodes;
    return one.withdrawn;
  });
}

void executable_graphs::withdraw(const restored_stage& stage) {
  const builder_turn turn(*this);
  withdraw_if([&](const restored_stage& one) { return &one == &stage; });
  const std::lock_guard lock(mutex_);
  std::erase_if(values_, [&](const auto& keyed) { return keyed.second.first == &stage; });
}

void executable_graphs::withdraw_users_of(CUevent event) {
  if (const std::lock_guard lock(mutex_); events_.erase(event) == 0) return;
  const builder_turn turn(*this);
  builder_.drop_builder_graphs();
  withdraw_if([&](const restored_stage& stage) { return std::ranges::count(stage.events, event) != 0; });
}

void executable_graphs::destroy_graphs_of(ncclComm_t communicator) {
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

executable_graphs::job* executable_graphs::find(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = graphs_.find(key);
  return found == graphs_.end() ? nullptr : found->second;
}

// Only the holder of the turn changes a job, and does so under the mutex.
CUgraphExec executable_graphs::build(job& wanted) {
  if (wanted.exec != nullptr || wanted.withdrawn) return wanted.exec;
  const timeline_span span("build graph", wanted.entry->key);
  CUgraphExec exec = builder_.build(*wanted.stage, *wanted.entry, wanted.decoded);
  const std::lock_guard lock(mutex_);
  unbuilt_nodes_[context_of(*wanted.stage)] -= wanted.entry->nodes;
  return wanted.exec = exec;
}

CUgraphExec executable_graphs::graph(const std::string& key) {
  job* const wanted = find(key);
  if (wanted == nullptr) return nullptr;
  if (const std::lock_guard lock(mutex_); wanted->exec != nullptr) return wanted->exec;
  const timeline_span span("wait for graph", key);
  const builder_turn turn(*this);
  return build(*wanted);
}

CUgraph executable_graphs::copy(const std::string& key) {
  const builder_turn turn(*this);
  const job* const wanted = find(key);
  if (wanted == nullptr) return nullptr;
  if (wanted->entry->has_collectives) fail("it has NCCL calls, which cannot be copied");
  return builder_.copy(*wanted->stage, *wanted->entry);
}

std::optional<std::string_view> executable_graphs::value(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = values_.find(key);
  return found == values_.end() ? std::nullopt : std::optional(found->second.second);
}

std::uint64_t executable_graphs::unbuilt_bytes(CUcontext context) const {
  const std::lock_guard lock(mutex_);
  const auto found = unbuilt_nodes_.find(context);
  return found == unbuilt_nodes_.end() ? 0 : graph_bytes(found->second);
}

void executable_graphs::while_idle(const std::function<std::optional<std::uint32_t>()>& call) {
  const builder_turn turn(*this);
  builder_.drop_builder_graphs();
  if (const std::optional<std::uint32_t> device = call()) {
    withdraw_if([&](const restored_stage& stage) { return uses_device(stage, *device); });
    const std::lock_guard lock(mutex_);
    std::erase_if(with_collectives_,
                  [&](const auto& one) { return one.first->stage->record.device == *device; });
  }
}

// The caller of these three holds the mutex.
bool executable_graphs::program_is_busy() const {
  return turn_is_taken_ || waiting_for_turn_ != 0 ||
         std::chrono::steady_clock::now() - last_call_ < least_pause;
}

// Builds `next`, or with none lets go of what building needed.
void executable_graphs::work_in_background(std::unique_lock<std::mutex>& lock, job* next) {
  auto spent = next == nullptr ? std::exchange(decoded_, {}) : decltype(decoded_)();
  turn_is_taken_ = true;
  lock.unlock();
  try {
    if (next != nullptr) build(*next);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): whoever asks for it tries again
  }
  if (next == nullptr) builder_.drop_builder_graphs();
  spent.clear();
  lock.lock();
  if (next != nullptr) finish_first();
  turn_is_taken_ = false;
  turn_is_free_.notify_all();
}

void executable_graphs::finish_first() {
  queue_.front()->decoded = nullptr;
  queue_.pop_front();
}

void executable_graphs::run_in_background() {
  std::uint64_t nodes_since_extension = nodes_per_heap_extension;
  bool is_tidy = true;
  std::unique_lock lock(mutex_);
  const auto has_news = [&] { return stopping_ || !queue_.empty(); };
  while (!stopping_) {
    if (queue_.empty()) {
      // Stages may come one by one, so the builder graphs are kept for a moment.
      background_is_idle_ = true;
      if (is_tidy) has_news_.wait(lock, has_news);
      if (has_news_.wait_for(lock, std::chrono::seconds(1), has_news) || program_is_busy()) continue;
      work_in_background(lock, nullptr);
      is_tidy = true;
      continue;
    }
    is_tidy = false;
    if (program_is_busy()) {
      has_news_.wait_for(lock, time_to_stand_back);
    } else if (queue_.front()->exec != nullptr || queue_.front()->withdrawn) {
      finish_first();
    } else if (nodes_since_extension >= nodes_per_heap_extension) {
      lock.unlock();
      extend_thread_heap();
      nodes_since_extension = 0;
      lock.lock();
    } else {
      nodes_since_extension += queue_.front()->entry->nodes;
      work_in_background(lock, queue_.front());
    }
  }
}

void executable_graphs::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  has_news_.notify_one();
  std::thread background = std::move(thread_);
  lock.unlock();
  if (background.joinable()) background.join();
}

}  // namespace medusa
