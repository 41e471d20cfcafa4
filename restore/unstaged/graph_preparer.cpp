#include "restore/unstaged/graph_preparer.hpp"

#include <algorithm>
#include <charconv>

#include "restore/graphs/executable_graphs.hpp"
#include "restore/reporting/timeline.hpp"
#include "serialization/unstaged.hpp"
#include "support/scope_exit.hpp"
#include "support/thread.hpp"

namespace medusa {
namespace {

using namespace std::chrono_literals;

// Unclaimed graphs take at most 1/held_share of a GPU's memory, and leave 1/free_share of it free. The driver
// allocates for launches and streams, and Medusa cannot release memory in time for those.
constexpr std::uint64_t held_share = 16;
constexpr std::uint64_t free_share = 32;
constexpr int most_failures = 3;
// Preparing competes with the program's own instantiation. So after `futile_run` graphs in a row that differ,
// as garbage in their padding makes them, only every `probe_step`th graph is prepared.
constexpr std::size_t futile_run = 4;
constexpr std::size_t probe_step = 8;
// Setting a function's attribute is part of many launches, so it does not wake the thread.
constexpr auto poll_period = 20ms;
// How long unclaimed graphs are kept once the program has instantiated as many graphs as were recorded.
constexpr std::chrono::seconds last_patience = 5s;

constexpr const char* no_room = "the GPU has too little free memory";

}  // namespace

class graph_preparer::turn {
 public:
  explicit turn(graph_preparer& owner, bool in_background = false) : owner_(owner) {
    std::unique_lock lock(owner_.mutex_);
    if (!in_background) ++owner_.waiting_for_turn_;
    owner_.changed_.wait(
        lock, [&] { return !owner_.turn_is_taken_ && (!in_background || owner_.waiting_for_turn_ == 0); });
    if (!in_background) --owner_.waiting_for_turn_;
    owner_.turn_is_taken_ = true;
    owner_.has_news_ |= !in_background;
  }
  ~turn() {
    const std::lock_guard lock(owner_.mutex_);
    owner_.turn_is_taken_ = false;
    owner_.changed_.notify_all();
  }
  turn(const turn&) = delete;
  turn& operator=(const turn&) = delete;

 private:
  graph_preparer& owner_;
};

graph_preparer::graph_preparer(process_state& process, const chunk_source& chunks, const rank_record& rank,
                               handed_graphs& handed, const std::atomic<std::uint64_t>& queries,
                               options chosen)
    : process_(process),
      chunks_(chunks),
      handed_(handed),
      queries_(queries),
      options_(std::move(chosen)),
      code_(process, chunks),
      builder_(chunks) {
  for (const stage_entry& entry : rank.stages) {
    jobs_.push_back({.entry = &entry, .number = graph_jobs_.size(), .is_settled = !is_saved(entry)});
    if (unstaged::is_graph(entry)) graph_jobs_.push_back(jobs_.size() - 1);
    unsettled_ += is_saved(entry) ? 1 : 0;
  }
  thread_ = start_thread("medusa-prepare", [this] { run(); });
}

// ---- Bookkeeping

prepared_graph graph_preparer::remove_prepared(job& one) {
  auto listed = prepared_.lower_bound(one.prepared->description.whole);
  while (&jobs_[listed->second] != &one) ++listed;
  prepared_.erase(listed);
  return *std::exchange(one.prepared, std::nullopt);
}

void graph_preparer::discard(job& one) {
  if (one.prepared) trash_.emplace_back(remove_prepared(one), graph_bytes(one.entry->nodes));
}

void graph_preparer::settle(job& one) {
  discard(one);
  if (!std::exchange(one.is_settled, true)) --unsettled_;
}

bool graph_preparer::is_futile() const { return changed_in_a_row_ >= futile_run && !options_.is_checking; }

std::uint64_t graph_preparer::held_bytes(CUcontext context) const {
  const std::lock_guard lock(mutex_);
  const auto found = held_.find(context);
  return found == held_.end() ? 0 : found->second;
}

void graph_preparer::empty_trash() {
  std::unique_lock lock(mutex_);
  for (const auto& [prepared, bytes] : std::exchange(trash_, {})) {
    held_[prepared.context] -= bytes;
    lock.unlock();
    destroy(prepared);
    memory_.clear();
    lock.lock();
  }
}

void graph_preparer::drop_if(const std::function<bool(const job&)>& is_unwanted) {
  {
    const std::lock_guard lock(mutex_);
    for (job& one : jobs_) {
      if (one.prepared && is_unwanted(one)) discard(one);
    }
  }
  empty_trash();
}

// A prepared graph is valid while its stamp is unchanged. Instantiating may tie a copy or fill to the memory
// that is at its address then, so the stamp identifies the allocations, not only their addresses. Returns
// nothing if one of them does not exist.
std::optional<std::vector<std::uint64_t>> graph_preparer::stamp_of(const job& one) const {
  std::vector<std::uint64_t> stamp{settings_};
  for (const std::uint64_t address : *one.operands) {
    const std::optional<allocation> holder = process_.memory.find(address);
    if (!holder) return std::nullopt;
    stamp.push_back(holder->serial);
    if (holder->kind() != memory_kind::reservation) continue;
    stamp.push_back(unmaps_);
    if (!process_.mappings.covers({address, 1})) return std::nullopt;
  }
  return stamp;
}

// ---- The thread

bool graph_preparer::has_room(std::uint32_t device, std::uint64_t bytes) {
  CUcontext context = process_.devices.context(device);
  if (!memory_.contains(device)) {
    const context_scope scope(context);
    std::size_t free = 0;
    std::size_t total = 0;
    MEDUSA_CUDA(cuMemGetInfo, &free, &total);
    memory_[device] = {free, total};
  }
  const auto [free, total] = memory_[device];
  return free >= bytes + total / free_share &&
         (bytes == 0 || held_bytes(context) + bytes <= total / held_share);
}

void graph_preparer::drop_stale() {
  drop_if([&](const job& one) { return stamp_of(one) != one.stamp; });
  for (auto one = jobs_.rbegin(); one != jobs_.rend(); ++one) {
    if (const std::lock_guard lock(mutex_); !one->prepared) continue;
    if (has_room(one->device, 0)) continue;
    std::unique_lock lock(mutex_);
    discard(*one);
    lock.unlock();
    empty_trash();
  }
}

const char* graph_preparer::build(job& one, std::optional<stage_record> record) {
  if (!record && !one.operands) record = get_stage(chunks_, one.entry->record);
  if (!one.operands) one.operands = builder_.operands_of(*record);
  std::optional<std::vector<std::uint64_t>> stamp = stamp_of(one);
  if (!stamp) return "the program had not allocated a buffer that it copies or fills";

  const timeline_span span("prepare graph", std::to_string(one.number + 1));
  restored_stage stage{record ? std::move(*record) : get_stage(chunks_, one.entry->record)};
  stage.process = &process_;
  code_.resolve(*one.needs, stage);
  const context_scope scope(process_.devices.context(one.device));
  const std::shared_ptr<source_graph> source = builder_.write(stage);

  std::unique_lock lock(mutex_);
  if (one.is_settled) return nullptr;
  instantiating_ = &one;
  const scope_exit done([&] {
    if (!lock) lock.lock();
    instantiating_ = nullptr;
    changed_.notify_all();
  });
  lock.unlock();
  memory_.clear();
  prepared_graph prepared = prepare_graph(
      source, stage.record.graphs[0].instantiate_flags & ~std::uint64_t{CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD});
  lock.lock();
  held_[prepared.context] += graph_bytes(one.entry->nodes);
  prepared_.emplace(prepared.description.whole, &one - jobs_.data());
  ever_prepared_.insert(prepared.description.steps.begin(), prepared.description.steps.end());
  one.prepared = std::move(prepared);
  one.stamp = std::move(*stamp);
  if (one.is_settled) discard(one);
  return nullptr;
}

// Takes the job as far as it can go now. Returns why it cannot go further, or null.
const char* graph_preparer::advance(job& one) {
  std::optional<stage_record> record;
  if (!one.needs) {
    record = get_stage(chunks_, one.entry->record);
    const std::string queries =
        unstaged::value_of(get_config(chunks_, record->config), unstaged::queries_key);
    std::from_chars(queries.data(), queries.data() + queries.size(), one.queries);
    one.device = record->device;
    one.needs = code_.add(*record);
  }
  // Kernels and graphs take memory, and the program is going to size something by what is free. Or it is
  // going to set a limit, which a driver may refuse once it has loaded a kernel that the limit is for.
  if (queries_ < one.queries) return "the program had not yet set its limits or asked for the free memory";
  if (!process_.devices.has_context(one.device)) return "the program had not used its GPU";

  const std::uint64_t kernels_before = code_.kernels_loaded();
  const char* obstacle = code_.load(*one.needs, has_room(one.device, 0));
  if (code_.kernels_loaded() != kernels_before) memory_.clear();
  if (obstacle != nullptr || !unstaged::is_graph(*one.entry)) return obstacle;

  if (const std::lock_guard lock(mutex_); is_futile() && one.number % probe_step != 0)
    return "the graphs before it differed from the recorded ones";
  obstacle = code_.check_attributes(*one.needs);
  polls_ |= obstacle != nullptr;
  if (obstacle != nullptr) return obstacle;
  if (!has_room(one.device, graph_bytes(one.entry->nodes))) return no_room;
  return build(one, std::move(record));
}

void graph_preparer::work_on(job& one) {
  if (const std::lock_guard lock(mutex_); one.is_settled || one.prepared) return;
  const turn mine(*this, true);
  if (has_ended_) return;
  empty_trash();
  std::string obstacle;
  try {
    if (const char* found = advance(one)) obstacle = found;
  } catch (const std::exception& failure) {
    obstacle = failure.what();
    ++one.failures;
    polls_ = true;
  }
  const std::lock_guard lock(mutex_);
  one.obstacle = obstacle.empty() ? "the program got to it first" : obstacle;
  if (one.failures >= most_failures || (obstacle.empty() && !unstaged::is_graph(*one.entry))) settle(one);
}

// Waits until another round is worth making. Returns false if no further graph will be prepared.
bool graph_preparer::wait_for_round() {
  std::unique_lock lock(mutex_);
  is_in_round_ = false;
  changed_.notify_all();
  const auto deadline = [&] {
    const bool is_past_all = instantiated_ >= graph_jobs_.size();
    return last_progress_ + (is_past_all ? std::min(options_.patience, last_patience) : options_.patience);
  };
  const auto is_done = [&] { return has_ended_ || (unsettled_ == 0 && instantiated_ >= graph_jobs_.size()); };
  changed_.wait_until(lock, polls_ ? std::min(deadline(), clock::now() + poll_period) : deadline(),
                      [&] { return has_news_ || is_done(); });
  has_news_ = false;
  return is_in_round_ = !is_done() && clock::now() < deadline();
}

void graph_preparer::run() {
  relax_capture_mode_for_good();
  while (wait_for_round()) {
    polls_ = false;
    try {
      const turn mine(*this, true);
      if (has_ended_) break;
      memory_.clear();
      code_.look_again();
      drop_stale();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): each graph meets the same failure
    }
    for (job& one : jobs_) {
      if (!has_ended_) work_on(one);
    }
  }
  if (has_ended_) return;
  end();
  options_.on_end();
}

// ---- The program's threads

graph_preparer::job* graph_preparer::find_identical(const graph_description& live) {
  const auto [first, last] = prepared_.equal_range(live.whole);
  for (auto candidate = first; candidate != last; ++candidate) {
    job& one = jobs_[candidate->second];
    const graph_description& own = one.prepared->description;
    if (own.outline == live.outline && own.contents == live.contents && stamp_of(one) == one.stamp)
      return &one;
  }
  return nullptr;
}

void graph_preparer::explain(claim& result, const job* expected, const graph_description* live) const {
  const auto miss = [&](reason why, std::string message) {
    result.report.why = why;
    result.report.message = std::move(message);
  };
  if (expected == nullptr) return miss(reason::graph_changed, "the capture ended before it");
  if (!is_saved(*expected->entry)) {
    result.report.result = outcome::always_runs;
    result.report.message = expected->entry->always_runs;
    return;
  }
  if (!expected->prepared) return miss(reason::graph_not_ready, expected->obstacle);

  const graph_description& own = expected->prepared->description;
  if (live != nullptr && own.whole == live->whole)
    return miss(reason::graph_not_ready, "its buffers, limits or cache preferences have just changed");
  if (live != nullptr && live->whole == digest{} && ever_prepared_.contains(live->steps.back()))
    return miss(reason::graph_not_ready, expected->obstacle);  // it was prepared during the comparison
  const bool has_outline = live != nullptr && own.outline.starts_with(live->outline);
  // One graph more or less than at capture must not cost all that follow theirs.
  result.spares_job = !has_outline || ever_prepared_.contains(live->whole);
  miss(reason::graph_changed,
       has_outline
           ? "its arguments have other bytes than at capture: addresses, numbers, or garbage in their padding"
           : "its nodes, kernels, attributes, edges or flags are not those of the capture");
}

// Describes the program's graph, and stops early once it differs from every graph that has been prepared. It
// releases the lock meanwhile.
std::optional<graph_description> graph_preparer::describe(CUgraph graph, std::uint64_t flags,
                                                          std::unique_lock<std::mutex>& lock) const {
  if (prepared_.empty()) return std::nullopt;
  lock.unlock();
  const scope_exit relock([&] { lock.lock(); });
  try {
    return describe_graph(graph, flags, [this](const digest& step) {
      const std::lock_guard again(mutex_);
      return ever_prepared_.contains(step);
    });
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

claim graph_preparer::take(CUgraph graph, std::uint64_t flags) {
  claim result;
  std::unique_lock lock(mutex_);
  const auto expected = [&] {
    return instantiated_ < graph_jobs_.size() ? &jobs_[graph_jobs_[instantiated_]] : nullptr;
  };
  if (options_.is_checking) {
    has_news_ = true;
    changed_.notify_all();
    changed_.wait(lock, [&] { return (!has_news_ && !is_in_round_) || has_ended_; });
  }
  const stopwatch own_time;
  // Instantiation does not scale across threads, so starting on the same graph would be no quicker.
  changed_.wait(lock, [&] { return instantiating_ == nullptr || instantiating_ != expected(); });

  std::optional<graph_description> live = describe(graph, flags, lock);
  job* const found = live ? find_identical(*live) : nullptr;
  if (found == nullptr) {
    explain(result, expected(), live ? &*live : nullptr);
    return result;
  }
  if (handed_.may_have_user_objects(graph, live->has_children)) {
    result.report = {.result = outcome::always_runs, .message = "it may retain user objects"};
    return result;
  }
  const auto may_run_elsewhere = [&](CUgraphNode node) {
    return process_.node_contexts.may_run_elsewhere(node, found->prepared->context);
  };
  if (std::ranges::any_of(live->transfers, may_run_elsewhere)) {
    result.report = {.result = outcome::always_runs, .message = "it may copy or fill in another context"};
    return result;
  }

  const prepared_graph prepared = remove_prepared(*found);
  held_[prepared.context] -= graph_bytes(found->entry->nodes);
  settle(*found);
  lock.unlock();
  try {
    use_events(prepared, *live);
    handed_.add(prepared, graph, std::move(live->nodes));
  } catch (const std::exception& failure) {
    destroy(prepared);
    result.report = {.why = reason::graph_not_ready, .message = failure.what()};
    return result;
  }
  result.exec = prepared.exec;
  result.report = {.result = outcome::restored, .graphs = 1, .microseconds = own_time.microseconds()};
  result.spares_job = true;
  return result;
}

void graph_preparer::conclude(const claim& result) {
  const std::lock_guard lock(mutex_);
  if (instantiated_ < graph_jobs_.size()) {
    const std::size_t place = graph_jobs_[instantiated_];
    if (!result.spares_job) settle(jobs_[place]);
    if (place != 0 && !unstaged::is_graph(*jobs_[place - 1].entry)) settle(jobs_[place - 1]);
  }
  if (result.exec != nullptr) changed_in_a_row_ = 0;
  if (result.report.why == reason::graph_changed) ++changed_in_a_row_;
  if (instantiated_++ < graph_jobs_.size() || result.exec != nullptr) last_progress_ = clock::now();
  // Waking the thread for nothing could take the processor from the program.
  if (unsettled_ == prepared_.size() && trash_.empty() && instantiated_ < graph_jobs_.size()) return;
  has_news_ = true;
  changed_.notify_all();
}

// A server never stops allocating, so allocations count as progress only until its first graph.
void graph_preparer::note_progress() {
  const std::lock_guard lock(mutex_);
  if (instantiated_ == 0) last_progress_ = clock::now();
  has_news_ = true;
  changed_.notify_all();
}

void graph_preparer::note_setting() {
  ++settings_;
  note_progress();
}

// Most unloads come from dlclose, which holds the dynamic loader's lock, and the driver may need that lock
// for a call of the background thread's. So an unload waits for the turn only if the thread holds the module.
// Once the module is unlisted, the thread can no longer find it.
void graph_preparer::unloading(void* module_or_library, const std::function<void()>& unlist) {
  const std::weak_ptr<loaded_module> module = process_.modules.by_handle(module_or_library);
  unlist();
  if (module.expired()) return;
  const turn mine(*this);
  if (has_ended_) return;
  drop_if([&](const job& one) { return code_.uses(*one.needs, module_or_library); });
  builder_.drop_sources();
  code_.forget(module_or_library);
}

// If the context lives on, as after most releases of a primary one, its graphs are prepared again.
void graph_preparer::ending_context(CUcontext context, const std::function<bool()>& end) {
  const turn mine(*this);
  if (!has_ended_) {
    drop_if([](const job&) { return true; });
    builder_.drop_sources();
    code_.forget(nullptr);
  }
  if (end()) builder_.forget_context(context);
}

void graph_preparer::end() {
  const turn mine(*this);
  if (has_ended_) return;
  drop_if([](const job&) { return true; });
  builder_.drop_sources();
  code_.unload_unclaimed();
  process_.memory.stop();
  const std::lock_guard lock(mutex_);
  for (job& one : jobs_) one.obstacle = "Medusa had released what it prepared";
  has_ended_ = true;
}

void graph_preparer::stop() {
  std::unique_lock lock(mutex_);
  has_ended_ = true;
  changed_.notify_all();
  std::thread background = std::move(thread_);
  lock.unlock();
  if (background.joinable()) background.join();
}

}  // namespace medusa
