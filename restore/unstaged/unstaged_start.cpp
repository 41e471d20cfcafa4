#include "restore/unstaged/unstaged_start.hpp"

#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "restore/archive/archive_choice.hpp"
#include "restore/reporting/timeline.hpp"
#include "runtime/identity.hpp"
#include "serialization/unstaged.hpp"
#include "support/exit.hpp"
#include "support/file.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"
#include "support/thread.hpp"

namespace medusa {
namespace {

constexpr std::uint64_t default_patience = 300;
constexpr std::uint64_t longest_patience = 1 << 24;
constexpr std::size_t most_reported_graphs = 20'000;
// An archive that cannot be read may be one of stages, and the first stage then says what is wrong with it.
constexpr std::chrono::seconds wait_for_a_stage{5};

// The recorded process that is most like this one. A wrong choice costs time, and nothing else.
const rank_record& choose_process(const archive& file, const device_table& devices) {
  const config_record own = process_identity(devices);
  const std::string program = file_id(program_path());
  const rank_record* best = nullptr;
  int best_score = -1;
  for (const rank_record& rank : file.index().ranks) {
    const auto saved = std::ranges::find_if(rank.stages, is_saved);
    if (saved == rank.stages.end()) continue;
    const stage_record record = get_stage(file, saved->record);
    if (record.files.empty() || record.files.front().id != program) continue;
    const config_record recorded = get_config(file, record.config);
    int score = 0;
    for (const char* key : {unstaged::rank_key, unstaged::arguments_key, unstaged::device_key})
      score = 2 * score + (unstaged::value_of(recorded, key) == unstaged::value_of(own, key) ? 1 : 0);
    if (score <= best_score) continue;
    best = &rank;
    best_score = score;
  }
  if (best == nullptr) {
    missed(reason::program_changed, "the archive has no graphs of this build of {} ({})",
           file_name(program_path()), program);
  }
  return *best;
}

// medusa.h looks its functions up by name, so a program that is compiled to begin a stage holds this one.
bool program_begins_stages() {
  constexpr std::string_view name = "medusa_stage_begin";
  constexpr std::uint64_t piece = 1 << 20;
  try {
    const file program = file::open_regular(program_path());
    for (std::uint64_t offset = 0, size = program.size(); offset < size; offset += piece) {
      if (program.read_at(offset, std::min(piece + name.size(), size - offset)).find(name) !=
          std::string::npos)
        return true;
    }
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): a program may be executable and not readable
  }
  return false;
}

// Whether the archive holds stages. Nothing if it cannot be read.
std::optional<bool> has_stages(const archive* opened, const std::string& path) {
  try {
    return !unstaged::is_in(opened != nullptr ? opened->index() : any_archive(path)->index());
  } catch (const error&) {
    return std::nullopt;
  }
}

std::string summary_line(const start_report& report, std::uint64_t kernels) {
  const auto count = [&](auto value, auto field) { return std::ranges::count(report.stages, value, field); };
  std::string line = report.world_size > 1 ? fmt::format("process {} ", report.rank) : "";
  line += fmt::format(
      "prepared {} of {} and {} in the background on {}", count(outcome::restored, &stage_report::result),
      count_text(report.stages.size(), "graph"), count_text(kernels, "kernel"), report.machine.gpu);
  const auto add = [&](std::ptrdiff_t graphs, const char* what) {
    if (graphs != 0) line += fmt::format("; {} {}", graphs, what);
  };
  add(count(reason::graph_changed, &stage_report::why), "differed from the capture");
  add(count(reason::graph_not_ready, &stage_report::why), "came too early or could not be built");
  add(count(outcome::always_runs, &stage_report::result), "cannot be prepared");
  return line + "; the program's own host code ran as usual";
}

}  // namespace

graph_preparer* unstaged_start::preparer() const {
  graph_preparer* found = preparer_;
  return found != nullptr && !found->has_ended() ? found : nullptr;
}

// Stops the thread before the driver shuts down. The report comes first, since the thread may never stop if a
// signal handler has interrupted the driver.
void unstaged_start::stop_at_exit() {
  run_at_exit([this] {
    std::unique_lock lock(mutex_);
    finish_report();
    is_silent_ = true;
    lock.unlock();
    if (graph_preparer* preparer = preparer_) preparer->stop();
  });
}

void unstaged_start::begin(const archive& file) {
  const rank_record& rank = choose_process(file, process_.devices);
  report_.index = &source_.file().index();
  report_.rank = rank.rank;
  report_.world_size = rank.world_size;
  const std::uint64_t patience =
      options_.journal.empty() ? settings::number(settings::patience, default_patience) : longest_patience;
  if (!settings::is_usable_range(file.index().addresses))
    throw damaged_archive("its address range is not a usable one");
  process_.memory.start(file.index().addresses, get_layout(file, rank.layout).placements);
  name_timeline_process(fmt::format("process {} on {}", rank.rank, process_.machine().gpu));

  const auto on_end = [this] {
    mark_timeline("nothing more is prepared");
    const std::lock_guard lock(mutex_);
    finish_report();
  };
  stop_at_exit();
  preparer_ = &owned_preparer_.emplace(
      process_, file, rank, handed_, queries_,
      graph_preparer::options{std::chrono::seconds(std::min(patience, longest_patience)),
                              !options_.journal.empty(), on_end});
}

void unstaged_start::prepare() {
  if (is_prepared_) return;
  const std::lock_guard lock(mutex_);
  if (is_prepared_) return;
  const archive* file = source_.opened();
  try {
    if (file != nullptr && !unstaged::is_in(file->index())) is_silent_ = true;
    if (file != nullptr && !is_silent_) begin(*file);
  } catch (const std::exception&) {
    failure_ = miss::from_current_exception();
    process_.memory.stop();
  }
  is_prepared_ = true;
}

std::uint64_t unstaged_start::held_bytes() const {
  const graph_preparer* active = preparer();
  return active != nullptr ? active->held_bytes(current_context()) : 0;
}

void unstaged_start::note_progress() {
  if (graph_preparer* active = preparer()) active->note_progress();
}

void unstaged_start::note_unmapped() {
  if (graph_preparer* active = preparer()) active->note_unmapped();
}

void unstaged_start::note_free_memory_query() {
  ++queries_;
  note_progress();
}

void unstaged_start::note_adopted(void* module_or_library) {
  if (graph_preparer* begun = preparer_) begun->code().note_adopted(module_or_library);
}

void unstaged_start::note_limit(CUlimit limit, std::size_t value) {
  note_setting(current_context(), -1 - limit, value);
  note_free_memory_query();
}

void unstaged_start::note_cache_config(const void* owner, CUdevice device, CUfunc_cache config) {
  note_setting(owner, device, config);
}

// Only a change counts. Some programs repeat a setting before each launch, which must not cost them their
// prepared graphs.
void unstaged_start::note_setting(const void* owner, int which, std::uint64_t value) {
  graph_preparer* const active = preparer();
  if (active == nullptr) return;
  const std::lock_guard lock(settings_mutex_);
  const auto [known, is_new] = settings_.try_emplace({owner, which}, value);
  if (std::exchange(known->second, value) != value || is_new) active->note_setting();
}

// The caller of these four holds the mutex.
void unstaged_start::announce() {
  if (is_silent_ || !failure_ || std::exchange(is_announced_, true)) return;
  log_line(fmt::format("{}: {}",
                       options_.strict ? "graphs cannot be prepared, which ends a strict start"
                                       : "graphs are instantiated as usual",
                       failure_->message()));
}

void unstaged_start::tell_command(const stage_report& graph) {
  if (!journal_) {
    const std::string folder = options_.journal + unstaged::journal_folder;
    mkdir(folder.c_str(), 0700);  // if it is still missing, the journal says so
    journal_.emplace(folder);
    journal_->append(process_began{report_.rank, report_.world_size, 0, report_.machine});
  }
  journal_->append(stage_checked{graph.name, code_of(graph.result), graph.why ? code_of(*graph.why) : "",
                                 graph.message, graph.microseconds});
}

void unstaged_start::add(stage_report graph) {
  if (is_silent_ || report_.stages.size() >= most_reported_graphs) return;
  graph.name = fmt::format("graph {}", report_.stages.size() + 1);
  report_.stages.push_back(std::move(graph));
  try {
    if (!options_.journal.empty()) tell_command(report_.stages.back());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the journal is marked as failed
  }
  const graph_preparer* own = preparer_;
  if (own != nullptr && !failure_ && report_.stages.size() == own->recorded_graphs()) finish_report();
}

void unstaged_start::finish_report() {
  if (is_silent_ || std::exchange(reported_graphs_, report_.stages.size()) == report_.stages.size()) return;
  announce();
  if (!failure_ && !std::exchange(has_summarised_, true))
    log_line(summary_line(report_, preparer_.load()->code().kernels_loaded()));
  report_.archive = source_.path();
  try {
    if (!options_.report.empty()) write_report(options_.report, report_);
  } catch (const std::exception& failure) {
    log_line(fmt::format("the report was not written: {}", failure.what()));
  }
}

// Runs at the program's first graph. If the archive cannot be used, that is reported as this graph's miss,
// and nothing is prepared.
void unstaged_start::examine_archive() {
  std::unique_lock lock(mutex_);
  if (std::exchange(is_examined_, true) || is_silent_) return;
  report_.machine = process_.machine();
  const std::optional<bool> is_staged = has_stages(source_.opened(), options_.archive);
  if (is_staged ? *is_staged : program_begins_stages()) {
    is_silent_ = true;
    return;
  }
  try {
    source_.require_file();
  } catch (const std::exception&) {
    failure_ = miss::from_current_exception();
  }
  if (!failure_) return;

  add({.why = failure_->why(), .message = failure_->message()});
  if (is_staged || options_.strict) finish_report();
  if (options_.strict) _exit(settings::fatal_status);
  lock.unlock();
  if (graph_preparer* active = preparer()) active->end();
  if (is_staged) return;
  stop_at_exit();
  start_thread("medusa-report", [this] {
    std::this_thread::sleep_for(wait_for_a_stage);
    const std::lock_guard later(mutex_);
    finish_report();
  }).detach();
}

CUresult unstaged_start::instantiate(const instantiation& wanted, const std::function<CUresult()>& call) {
  const auto as_usual = [&] {
    const CUresult status = with_room(call);
    // A prepared graph that was destroyed with its context may have had the same handle.
    if (status == CUDA_SUCCESS) handed_.forget(*wanted.exec);
    return status;
  };
  constexpr std::uint64_t upload = CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD;
  const bool uploads = (wanted.flags & upload) != 0;
  try {
    if (!is_silent_ && process_.devices.current()) {
      source_.prepare();
      prepare();
      examine_archive();
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the driver judges the call
  }
  graph_preparer* const active = preparer();
  if (active == nullptr || (uploads && wanted.upload_stream == nullptr)) return as_usual();

  timeline_span span("instantiate a graph");
  const stopwatch clock;
  claim result = active->take(wanted.graph, wanted.flags & ~upload);
  if (result.exec != nullptr && uploads &&
      MEDUSA_TRY(cuGraphUpload, result.exec, wanted.upload_stream) != CUDA_SUCCESS) {
    handed_.forget(result.exec);
    destroy({result.exec, current_context()});
    result = {.report = {.why = reason::graph_not_ready, .message = "it could not be uploaded"}};
  }
  if (result.exec != nullptr) {
    *wanted.exec = result.exec;
  } else if (const CUresult status = as_usual(); status != CUDA_SUCCESS) {
    return status;
  }
  span.set_result(result.exec != nullptr ? "prepared" : result.report.message);
  result.report.total_microseconds = clock.microseconds();
  {
    const std::lock_guard lock(mutex_);
    add(result.report);
  }
  active->conclude(result);
  return CUDA_SUCCESS;
}

CUresult unstaged_start::with_room(const std::function<CUresult()>& call) {
  graph_preparer* const active = preparer();
  const CUresult status = call();
  if (active == nullptr) return status;
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    give_way();
    return call();
  }
  active->note_progress();
  return status;
}

CUresult unstaged_start::load_module(const std::function<CUresult()>& load) {
  return with_room([&] {
    std::shared_lock<std::shared_timed_mutex> none_in_background;
    if (graph_preparer* active = preparer()) none_in_background = active->code().hold_loads();
    return load();
  });
}

void unstaged_start::unload_module(void* module_or_library, const std::function<void()>& unlist) {
  graph_preparer* const active = preparer();
  if (active == nullptr) return unlist();
  active->unloading(module_or_library, unlist);
}

void unstaged_start::end_context(CUcontext context, const std::function<bool()>& end) {
  if (graph_preparer* active = preparer()) return active->ending_context(context, end);
  end();
}

void unstaged_start::give_way() {
  graph_preparer* const active = preparer();
  if (active == nullptr) return;
  active->end();
  mark_timeline("out of memory: nothing more is prepared");
  log_line("the program has run out of device memory, so Medusa has released the graphs that it prepared");
}

void unstaged_start::withdraw() {
  if (const std::lock_guard lock(mutex_); is_silent_.exchange(true)) return;
  if (graph_preparer* active = preparer()) active->end();
}

}  // namespace medusa
