#include "restore/restorer.hpp"

#include <unistd.h>

#include <algorithm>

#include "evidence/inputs.hpp"
#include "restore/reporting/wording.hpp"
#include "runtime/ranks/rank_wait.hpp"
#include "support/heap.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

// Returns why this rank, which has no miss of its own, cannot go ahead with the others. Nothing if it can.
std::optional<miss> objection(const ballot& own, const std::vector<ballot>& ballots) {
  for (std::size_t rank = 0; rank < ballots.size(); ++rank) {
    const ballot& other = ballots[rank];
    const auto because = [&](const char* what) {
      return miss(reason::peer_miss, fmt::format("rank {} {}", rank, what));
    };
    if (other.stage != own.stage) return because("began another stage");
    if (other.position == stance::recording) return because("is running under `medusa capture`");
    if (other.position != stance::can_restore && other.position != stance::always_runs)
      return because("cannot restore it");
    if (own.position == stance::can_restore && other.position == stance::can_restore &&
        other.capture_id != own.capture_id) {
      return because("has an archive from another capture");
    }
  }
  return std::nullopt;
}

}  // namespace

restorer::restorer(process_state& process, restore_options options)
    : process_(process),
      options_(std::move(options)),
      source_(process, options_.archive),
      checker_(process),
      is_active_(!options_.archive.empty()) {
  report_.is_checking = is_checking();
  if (!options_.timeline.empty()) open_timeline(options_.timeline);
}

std::optional<std::string> restorer::preview_value(std::uint32_t number, const std::string& key) {
  if (earlier_) return std::nullopt;
  try {
    if (!process_.devices.current() && !process_.devices.has_context(0)) return std::nullopt;
    const rank_record& rank = source_.require();
    if (number >= rank.stages.size()) return std::nullopt;
    // The last stage can hold what the whole start made, such as compile caches.
    for (const std::uint32_t stage : {number, static_cast<std::uint32_t>(rank.stages.size() - 1)}) {
      if (!is_saved(rank.stages[stage])) continue;
      for (const value_record& value : source_.decoded().values_of(stage)) {
        if (value.key == key) return get_blob(source_.file(), value.bytes);
      }
    }
  } catch (const std::exception& failure) {
    unusable_archive_ = miss::from_current_exception();
    // The stage itself might not hit this failure, and it must not restore with a condition unchecked.
    failed_condition_ = fmt::format("condition {} cannot be read: {}", in_quotes(key), failure.what());
  }
  return std::nullopt;
}

bool restorer::is_noise(const std::string& name) {
  if (is_checking()) {
    new_noise_.push_back({name});
    return true;
  }
  const archive* opened = source_.opened();
  return opened != nullptr &&
         std::ranges::count(opened->index().evidence.noisy_values, noisy_value{name}) != 0;
}

void restorer::prepare(const std::string& name, std::uint32_t number, attempt& tried) {
  if (earlier_) throw miss(*earlier_);
  const std::optional<std::uint32_t> current = process_.devices.current();
  const bool has_gpu = current.has_value() || process_.devices.has_context(0);
  if (has_gpu) {
    if (report_.machine.gpu.empty()) report_.machine = process_.machine();
    const rank_record& rank = source_.require();
    report_.index = &source_.file().index();
    tried.own.capture_id = rank.capture_id;
    recorded_stages_ = rank.stages.size();
    report_.stages.reserve(recorded_stages_);
    if (number < rank.stages.size()) entry_ = rank.stages[number];
  } else {
    entry_ = source_.peek(number);
  }
  if (!entry_ && is_ready_)
    entry_ = stage_entry{name, "it begins after medusa_ready, where the capture ended"};
  if (!entry_) missed(reason::stage_changed, "the capture ended after {}", count_text(number, "stage"));
  if (entry_->name != name)
    missed(reason::stage_changed, "stage {} of the capture was {}", number + 1, in_quotes(entry_->name));
  if (!entry_->always_runs.empty()) {
    tried.own.position = stance::always_runs;
    return;
  }
  if (!has_gpu) missed(reason::gpu_changed, "no CUDA context is current");
  apply(tried, number, current);
  tried.own.position = stance::can_restore;
}

void restorer::apply(attempt& tried, std::uint32_t number, std::optional<std::uint32_t> current) {
  const prepared_stage& prepared = tried.prepared.emplace(source_.decoded().take_stage(number));
  const stage_record& record = prepared.stage->record;
  const stage_code* cached_code = code_cache_.find(process_.modules, prepared);
  checker_.check(source_.decoded(), prepared, current, cached_code != nullptr);
  if (!failed_condition_.empty()) throw miss(reason::condition_failed, failed_condition_);
  if (!owned_graphs_)
    graphs_ = &owned_graphs_.emplace(source_.file(), process_.devices, process_.memory, graphs_witness());
  check_inputs();

  const relaxed_capture_scope scope;
  const std::uint64_t held_before = process_.memory.held();
  stage_applier& applier =
      tried.applier.emplace(process_, source_.decoded(), prepared, number + 1, cached_code);
  applier.apply([this] { owned_graphs_->build_queued(); });
  CUcontext context = applier.stage().contexts.at(record.device);
  checker_.check_room(*entry_, held_before,
                      owned_graphs_->reserve().shortfall(context, graph_bytes(entry_->nodes)));

  if (std::ranges::any_of(record.graphs, &graph_entry::has_collectives)) read_collective_graphs(tried);
  if (prepared.has_exports) tried.own.peer_token = process_.peers.serve();
  tried.own.has_imports = applier.has_imports();
}

void restorer::check_inputs() {
  if (entry_->inputs == chunk_id{}) return;
  const timeline_span span("check inputs");
  const inputs_record saved = get_inputs(source_.file(), entry_->inputs);
  process_.settle();
  std::vector<std::uint64_t> changed = changed_inputs(process_, saved);
  if (checking_) return checking_->note_changed_inputs(std::move(changed));
  if (changed.empty()) return;
  missed(reason::contents_changed, "what it saved may come from {}, which held something else at capture",
         describe(saved.inputs.at(changed.front() / most_blocks)));
}

void restorer::read_collective_graphs(attempt& tried) {
  const stage_record& record = tried.applier->stage().record;
  graph_reader reader(source_.file());
  for (const graph_entry& entry : record.graphs) {
    if (entry.has_collectives)
      tried.connections.add(tried.collective_graphs.emplace_back(reader.get(entry, record)), record);
  }
  tried.own.nccl_balance = tried.connections.balance();
  check_registrations(tried.collective_graphs, tried.applier->stage());
}

// Holds the vote. Whether a second vote follows depends on the ballots alone, so either all ranks hold it or
// none does.
outcome restorer::agree(const std::string& name, attempt& tried) {
  const rank_group& ranks = process_.declared.ranks;
  std::optional<timeline_span> span;
  if (ranks.world_size > 1) span.emplace("agree with the other ranks");
  const std::vector<ballot> ballots = vote(ranks, tried.own, name);
  if (!tried.failure) tried.failure = objection(tried.own, ballots);
  if (tried.failure) return outcome::miss;
  if (std::ranges::count(ballots, stance::always_runs, &ballot::position) != 0) return outcome::always_runs;
  std::uint64_t balance = 0;
  for (const ballot& one : ballots) balance += one.nccl_balance;
  if (balance != 0) {
    tried.why_it_runs = "the NCCL calls that the ranks captured in it do not pair up among themselves";
    if (ranks.rank == 0)
      log_line(fmt::format("stage {} always runs: {}.", in_quotes(name), tried.why_it_runs));
    return outcome::always_runs;
  }
  if (std::ranges::none_of(ballots, &ballot::has_imports)) return outcome::restored;

  try {
    tried.applier->open_imports(ballots);
  } catch (const std::exception&) {
    tried.failure = miss::from_current_exception();
    tried.own.position = stance::cannot_restore;
  }
  const std::vector<ballot> second = vote(ranks, tried.own, name);
  if (!tried.failure) tried.failure = objection(tried.own, second);
  return tried.failure ? outcome::miss : outcome::restored;
}

// The other ranks have restored by now, and wait for this one inside NCCL. A failure can no longer fall back
// to a normal start, so it ends the process.
std::vector<collective_graph> restorer::issue_nccl_calls(const std::string& name, attempt& tried) {
  if (tried.collective_graphs.empty()) return {};
  std::vector<collective_graph> issued;
  rank_wait waiting(process_.declared.ranks, name, rank_wait::kind::work_after_vote);
  try {
    for (const graph_entry& entry : restored_->record.graphs) {
      if (!entry.has_collectives) continue;
      const timeline_span span("issue the NCCL calls of", entry.key);
      waiting.begin(fmt::format("issuing the NCCL calls of graph {}", in_quotes(entry.key)));
      const context_scope scope(restored_->contexts.at(restored_->record.device));
      tried.connections.run(issued.size(), *restored_, process_.devices);
      issued.push_back(issue_calls(std::move(tried.collective_graphs[issued.size()]), *restored_, process_));
    }
  } catch (const std::exception& failure) {
    waiting.abandon(failure.what());
  }
  return issued;
}

void restorer::commit(const std::string& name, attempt& tried) {
  restored_ = tried.applier->commit();
  code_cache_.add(*tried.prepared, tried.applier->modules());
  owned_graphs_->add(*tried.prepared, issue_nccl_calls(name, tried));
}

const restored_stage* restorer::begin_stage(const std::string& name, std::uint32_t number) {
  span_.emplace("stage", name);
  clock_ = {};
  entry_.reset();
  restored_.reset();
  report_.rank = process_.declared.ranks.rank;
  report_.world_size = process_.declared.ranks.world_size;

  attempt tried{{stage_identity(name, number)}};
  try {
    if (is_checking() && !checking_)
      checking_.emplace(process_, options_.journal,
                        [this](const std::string& key) { return owned_graphs_->graph(key); });
    if (checking_) checking_->before_stage(std::exchange(new_noise_, {}));
    prepare(name, number, tried);
  } catch (const std::exception&) {
    tried.failure = miss::from_current_exception();
    tried.applier.reset();
    // A change of config is reworded where the changes are known.
    if (!earlier_ && tried.failure->why() != reason::config_changed) tried.failure = reworded(*tried.failure);
  }
  failed_condition_.clear();
  stage_report& stage = report_.stages.emplace_back(stage_report{name, agree(name, tried)});
  if (stage.result == outcome::restored) {
    commit(name, tried);
    stage.graphs = restored_->record.graphs.size();
  }
  tried.applier.reset();
  capture_id_ = tried.own.capture_id;
  if (stage.result == outcome::always_runs)
    stage.message = entry_->always_runs.empty() ? tried.why_it_runs : entry_->always_runs;
  stage.total_microseconds = stage.microseconds = clock_.microseconds();
  span_->set_result(tried.failure ? tried.failure->message() : code_of(stage.result));
  if (number == 0) name_timeline_process(fmt::format("rank {} on {}", report_.rank, report_.machine.gpu));
  if (tried.failure) announce(*tried.failure);
  return restored_.get();
}

void restorer::announce(const miss& failure) {
  deactivate();
  stage_report& stage = report_.stages.back();
  stage.why = failure.why();
  stage.message = failure.message();
  if (std::exchange(earlier_is_announced_, true)) return;
  earlier_ = miss(reason::earlier_miss, fmt::format("stage {} was a miss", in_quotes(stage.name)));
  if (options_.archive.empty() && !options_.strict) return;

  const std::string rank = report_.world_size > 1 ? fmt::format("rank {}: ", report_.rank) : "";
  if (!options_.strict)
    return log_line(fmt::format("{}stage {} runs normally: {}", rank, in_quotes(stage.name), stage.message));
  log_line(fmt::format("{}stage {} cannot be restored, which ends a strict start: {}", rank,
                       in_quotes(stage.name), stage.message));
  span_.reset();
  has_summarised_ = true;
  finish_report();
  _exit(settings::fatal_status);
}

// No later stage can restore, so new allocations and modules are left to the driver.
void restorer::deactivate() {
  is_active_ = false;
  process_.memory.stop();
  source_.stop_reading();
}

outcome restorer::end_stage(bool succeeded, const digest& values) {
  stage_report& stage = report_.stages.back();
  stage.total_microseconds = std::max(clock_.microseconds(), stage.microseconds);
  if (restored_ && !succeeded) owned_graphs_->withdraw_last_stage();
  if (follows_capture()) {
    const char* difference = nullptr;
    if (succeeded == entry_->discarded) {
      difference =
          succeeded ? "succeeded, and had failed at capture" : "failed, and had succeeded at capture";
    } else if (!restored_ && values != entry_->values) {
      difference = "put other values than at capture";
    }
    if (difference != nullptr) {
      earlier_ = miss(reason::earlier_miss, fmt::format("stage {} {}", in_quotes(stage.name), difference));
      deactivate();
    }
  }
  span_.reset();
  if (checking_) checking_->after_stage(report_, capture_id_, restored_.get(), graphs_);
  // A checking start goes on tracking, so that what it allocates and loads later can be compared too.
  if (report_.stages.size() >= recorded_stages_ && !checking_) deactivate();
  return stage.result;
}

void restorer::finish_report() {
  if (options_.archive.empty() || reported_stages_ == report_.stages.size()) return;
  reported_stages_ = report_.stages.size();
  if (!std::exchange(has_summarised_, true)) log_line(summary_of(report_));
  write_report_file();
}

void restorer::report_declined(cause_report cause) {
  report_.rank = process_.declared.ranks.rank;
  report_.world_size = process_.declared.ranks.world_size;
  report_.declined = std::move(cause);
  write_report_file();
}

void restorer::write_report_file() {
  report_.archive = source_.path();
  try {
    if (!options_.report.empty()) write_report(options_.report, report_);
  } catch (const std::exception& failure) {
    log_line(fmt::format("the report was not written: {}", failure.what()));
  }
}

void restorer::ready() {
  if (std::exchange(is_ready_, true)) return;
  mark_timeline("ready");
  finish_report();
  if (checking_) checking_->ready();

  // All that is freed here can be read from the archive again, should another stage begin.
  restored_.reset();
  code_cache_ = {};
  source_.stop_reading();
  if (owned_graphs_) {
    owned_graphs_->release_host_memory();
  } else if (source_.opened() != nullptr) {
    trim_heap();
  }
}

void restorer::at_exit() { finish_report(); }

}  // namespace medusa
