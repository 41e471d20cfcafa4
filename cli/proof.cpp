#include "cli/proof.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "cli/assembly.hpp"
#include "cli/probe.hpp"
#include "cli/summary.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

bool has_final_state(const process_story& story) {
  return story.state && (story.state->is_final || story.state->after_stages == story.stages.size());
}

// Whether `second` has repaired a stage, or has found that one must run.
bool has_dealt_with_a_stage(const recording& first, const recording& second) {
  return std::ranges::any_of(second.ranks, [&](const process_story* story) {
    const process_story* before = first.rank(story->began->rank);
    return std::ranges::any_of(story->changes,
                               [](const stage_changes& one) { return !one.repaired.empty(); }) ||
           before == nullptr || !std::ranges::equal(story->stages, before->stages, {}, is_saved, is_saved);
  });
}

}  // namespace

std::vector<module_record> modules_left_to_program(const chunk_source& chunks,
                                                   const std::vector<stage_entry>& stages) {
  std::map<digest, module_record> by_image;
  for (const stage_entry& stage : stages) {
    if (!is_saved(stage)) continue;
    for (const module_record& module : get_stage(chunks, stage.record).modules) {
      if (module.parts.empty()) by_image.emplace(module.image, module);
    }
  }
  const auto modules = std::views::values(by_image);
  return {modules.begin(), modules.end()};
}

evidence_plan first_plan() { return {.compares = true, .guesses_last_stage = true}; }

finished_start record_safely(starter& command, evidence_plan& plan) {
  try {
    return command.record(plan);
  } catch (const failed_in_replays& failure) {
    if (command.starts() == most_starts) throw;
    command.announce(
        fmt::format(
            "recording again: {}. A replay may be the cause, so the command starts again without them",
            failure.what()),
        command.starts() + 1 < most_starts ? 1 : 0);
  }
  plan.skips_replays = true;
  return command.record(plan);
}

proof::proof(starter& command, std::string candidate, evidence_plan plan, finished_start first)
    : command_(command),
      candidate_(std::move(candidate)),
      plan_(std::move(plan)),
      normal_(std::make_unique<recording>(std::move(first))) {
  has_other_hosts_ = normal_->ranks.size() < normal_->ranks.front()->began->world_size;
}

rank_plan& proof::plan_of(std::uint32_t rank) {
  const auto found = std::ranges::find(plan_.ranks, rank, &rank_plan::rank);
  return found != plan_.ranks.end() ? *found : plan_.ranks.emplace_back(rank_plan{rank});
}

std::unique_ptr<recording> proof::record() {
  return std::make_unique<recording>(record_safely(command_, plan_));
}

std::unique_ptr<recording> proof::record_for_noise() {
  std::unique_ptr<recording> another = record();
  require_repeatable_probe(normal_->start.probe_output, another->start.probe_output);
  add_noise(explained_->between_normal_starts, *normal_, *another);
  return another;
}

void proof::record_again_if_needed() {
  std::string why;
  bool was_cold = false;
  plan_.guesses_last_stage = false;
  for (const process_story* story : normal_->ranks) {
    if (!story->state || !story->state->is_final)
      plan_of(story->began->rank).state_after_stages = story->stages.size();
    for (const cache_noted& cache : story->caches) {
      if (!cache.variable.empty()) cache_variables_.insert(cache.variable);
      was_cold |= cache.was_filled;
      if (cache.was_filled || has_other_hosts_)
        why = "the first start filled a cache, and later starts find it full";
    }
    if (has_other_hosts_) continue;
    for (const stage_objection& objection : story->objections) {
      object({objection.stage}, objection.reason);
      why = "a stage that was saved has to run";
    }
    if (!has_final_state(*story) && story->evidence_failures.empty())
      why = "the command never calls medusa_ready, so its memory is compared after its last stage";
  }
  if (why.empty()) return;
  command_.announce("recording again: " + why, 1 + fixed_starts_after_check());
  const double first_seconds = normal_->start.seconds;
  normal_.reset();
  normal_ = record();
  if (was_cold) seconds_filling_caches_ = std::max(first_seconds - normal_->start.seconds, 0.0);
}

void proof::check() {
  checked_.reset();
  unlink(candidate_.c_str());
  assemble(normal_->ranks, candidate_);
  evidence_plan plan{.compares = true, .skips_replays = plan_.skips_replays};
  for (const process_story* story : normal_->ranks) {
    rank_plan& own = plan.ranks.emplace_back(rank_plan{story->began->rank});
    if (story->state) own.expected = *story->state;
    own.state_after_stages = own.expected.is_final ? 0 : own.expected.after_stages;
    for (const auto& [graph, replay] : story->replays) own.replays.push_back(graph);
  }
  command_.announce(fmt::format("checking: the command starts again, from the new archive{}",
                                cache_variables_.empty() ? "" : " and with empty caches"),
                    explained_ ? 0 : fixed_starts_after_check());
  checked_ = match_stages(*normal_, command_.check(candidate_, std::move(plan), cache_variables_), command_);
}

// A library may generate a kernel whose bytes differ in every start, and the checking start then lacks the
// recorded image. A second recording finds such images, and identifies them by their kernels' names instead.
void proof::check_allowing_for_generated_code() {
  try {
    return check();
  } catch (const stage_missed& miss) {
    if (miss.reason() != "module_missing" || !has_another_round()) throw;
    // The first start may have compiled an image that all later ones take from a cache. Such an image can
    // still be known by its bytes, so only later starts are compared with each other.
    const bool recorded_first_start = command_.starts() == 2;
    const char* purpose = "recording again, to see whether the program generates other code in each start";
    if (recorded_first_start) {
      command_.announce(purpose, 2);
      normal_ = record();
    }
    command_.announce(purpose, 1);
    for (const process_story* story : normal_->ranks)
      plan_of(story->began->rank).earlier_modules = modules_left_to_program(story->journal, story->stages);
    normal_ = record();
    std::set<std::string> origins;
    for (const process_story* story : normal_->ranks) {
      for (const module_record& module : modules_left_to_program(story->journal, story->stages)) {
        if (is_known_by_names(module)) origins.insert(module.origin);
      }
    }
    if (origins.empty() && !recorded_first_start) throw;
    for (const std::string& origin : origins) {
      command_.warn(
          fmt::format("the code that {} generates before a stage has other bytes in each start. Restored "
                      "graphs run the code "
                      "of their own start, which is recognised only by its kernels' names and parameters. "
                      "Cover what else "
                      "shapes those kernels with medusa_set_config",
                      in_quotes(origin)));
    }
  }
  check();
}

// A miss is safe, so an archive that misses only where the caches are empty still serves other machines.
void proof::check_first() {
  try {
    return check_allowing_for_generated_code();
  } catch (const stage_missed& miss) {
    if (cache_variables_.empty() || has_other_hosts_ || starts_left() == 0) throw;
    command_.warn(fmt::format("with only the archive's caches, {}", miss.what()));
  }
  cache_variables_.clear();
  check();
}

// For an archive in which some stages have been made to run. That can make a later stage miss.
void proof::check_or_give_up() {
  checked_.reset();
  // The other hosts are waiting for this start, even if this host has nothing to check.
  for (bool is_awaited = has_other_hosts_; is_awaited || !stages_to_check().empty(); is_awaited = false) {
    if (starts_left() == 0) return run_from(0, "capture has no start left to check it");
    try {
      return check();
    } catch (const stage_missed& miss) {
      const bool was_saved = stages_to_check().contains(miss.stage());
      run_from(was_saved && !has_other_hosts_ ? miss.stage() : 0, miss.what());
    }
  }
}

// The stages that are saved on all of this host's ranks, and whose restoring could change a result.
stage_set proof::stages_to_check() const {
  stage_set found;
  for (std::uint32_t stage = 0; stage < normal_->ranks.front()->stages.size(); ++stage) {
    const auto needs_check = [&](const process_story* story) {
      return stage < story->stages.size() && is_saved(story->stages[stage]) &&
             !story->only_carries_caches(stage);
    };
    if (std::ranges::all_of(normal_->ranks, needs_check)) found.insert(stage);
  }
  return found;
}

// Each stage keeps the first reason that it was given.
void proof::object(const stage_set& stages, const std::string& reason) {
  for (const std::uint32_t stage : stages) {
    if (std::ranges::count(plan_.objections, stage, &stage_objection::stage) == 0)
      plan_.objections.push_back({stage, reason});
  }
}

// Changes the recording in place. A saved stage may rest on how the earlier ones were recorded, so all that
// follow the first run too, as they do after a miss.
void proof::run_from(std::uint32_t first, const std::string& reason) {
  checked_.reset();
  for (process_story& story : normal_->start.processes) {
    for (std::uint32_t stage = first; stage < story.stages.size(); ++stage) {
      stage_entry& entry = story.stages[stage];
      if (!is_saved(entry) || story.only_carries_caches(stage)) continue;
      const auto own = std::ranges::find(plan_.objections, stage, &stage_objection::stage);
      make_always_run(entry, own != plan_.objections.end() ? own->reason : reason);
    }
  }
}

// A second normal start shows what is noise. It also finds what each stage changes, and saves that if it can.
void proof::explain(const verdict& found) {
  plan_.watches_stages = true;
  for (const finding& one : found.findings) {
    if (one.block) plan_of(one.rank).watched.push_back(*one.block);
    if (one.is_traced && !one.may_be_noise) object(one.stages, one.reason);
  }
  // If an answer that launched no graph differs, any of the memory that answers would excuse may be the
  // cause.
  const auto points_nowhere = [](const finding& one) { return !one.block && one.stages.empty(); };
  if (std::ranges::any_of(found.findings, points_nowhere)) {
    for (const auto& [rank, blocks] : found.excusable)
      std::ranges::copy(blocks, std::back_inserter(plan_of(rank).watched));
  }
  for (const process_story* story : normal_->ranks) {
    if (story->state) plan_of(story->began->rank).expected.modules = story->state->modules;
  }
  command_.announce(found.findings.empty()
                        ? "recording again, in step with the other hosts"
                        : "recording again, to tell noise from what stages do: the two starts differ",
                    has_other_hosts_ ? 1 : 0);
  explained_.emplace();
  second_ = record_for_noise();
  explained_->watched = second_.get();
  if (!has_other_hosts_ && (starts_left() == 0 || !has_dealt_with_a_stage(*normal_, *second_) ||
                            judge(*normal_, *checked_, &*explained_).findings.empty()))
    return;
  checked_.reset();
  normal_ = std::move(second_);
  check_or_give_up();
}

// Returns a reason for each stage that has to run.
std::map<std::uint32_t, std::string> proof::blame(const verdict& found) const {
  const stage_set saved = stages_to_check();
  const auto still_saved = [&](stage_set stages) {
    std::erase_if(stages, [&](std::uint32_t stage) { return !saved.contains(stage); });
    return stages;
  };
  // From the surest to the least sure.
  const std::array<std::function<stage_set(const finding&)>, 4> suspects{
      [&](const finding& one) { return one.is_traced ? still_saved(one.stages) : stage_set(); },
      [&](const finding& one) { return still_saved(one.stages); },
      [&](const finding&) { return still_saved(found.stages_with_losses); },
      [&](const finding&) { return stages_to_check(); }};
  std::map<std::uint32_t, std::string> reasons;
  std::vector<bool> has_suspect(found.findings.size());
  for (const auto& suspects_of : suspects) {
    for (std::size_t i = 0; i < found.findings.size(); ++i) {
      for (const std::uint32_t stage : has_suspect[i] ? stage_set() : suspects_of(found.findings[i])) {
        reasons.emplace(stage, found.findings[i].reason);
        has_suspect[i] = true;
      }
    }
    // These stages may be the cause of the other differences too. The next check will tell.
    if (!reasons.empty() && has_another_round()) break;
  }
  return reasons;
}

void proof::make_stages_run(const verdict& found) {
  const std::map<std::uint32_t, std::string> reasons = blame(found);
  const bool is_all = reasons.size() == stages_to_check().size();
  // Two normal starts can agree by chance, so a start that no later step needs looks for more noise.
  if (explained_ && !has_other_hosts_ && starts_left() > (is_all ? 0 : 2) &&
      std::ranges::all_of(found.findings, &finding::may_be_noise)) {
    command_.announce("recording again, to see whether the difference is noise after all", 0);
    static_cast<void>(record_for_noise());
    return;
  }

  for (const auto& [stage, reason] : reasons) object({stage}, reason);
  if (has_another_round() && !is_all) {
    command_.announce(fmt::format("recording again: {} must run", count_text(reasons.size(), "more stage")),
                      1);
    checked_.reset();
    normal_ = record();
    if (explained_) explained_->watched = normal_.get();
    return check_or_give_up();
  }
  const std::uint32_t first = reasons.begin()->first;
  const bool can_check = starts_left() != 0 && !has_other_hosts_;
  run_from(
      can_check ? first : 0,
      fmt::format("stage {} has to run, and capture can make no further start to check the others without it",
                  in_quotes(normal_->ranks.front()->stages[first].name)));
  if (can_check) check_or_give_up();
}

// Keeps what was reached, and leaves out of each stage's inputs the blocks that differ from start to start.
void proof::conclude(const verdict& found) {
  evidence_ = found.evidence;
  std::set<noisy_value> noisy_values;
  for (const checked_rank& rank : checked_->ranks) {
    for (const stage_checked& stage : rank.restored->checked)
      noisy_values.insert(stage.noisy_values.begin(), stage.noisy_values.end());
  }
  evidence_.noisy_values.assign(noisy_values.begin(), noisy_values.end());
  for (std::size_t i = 0; i < checked_->ranks.size(); ++i) {
    const checked_rank& rank = checked_->ranks[i];
    process_story& story = normal_->start.processes.at(rank.normal - normal_->start.processes.data());
    for (std::size_t stage = 0; stage < story.stages.size(); ++stage) {
      if (!rank.restores(stage)) continue;
      story.stages[stage].reached = found.reached[i][stage];
      for (const std::uint64_t changed : rank.results[stage]->changed_inputs)
        story.inputs[stage].at(changed / most_blocks).input.digests.at(changed % most_blocks) = no_digest;
    }
  }
}

void proof::run() {
  require_a_usable_stage(*normal_, nullptr);
  record_again_if_needed();
  if (!stages_to_check().empty() || has_other_hosts_ || !cache_variables_.empty()) {
    check_first();
    require_a_usable_stage(*normal_, checked());
  }
  while (checked_) {
    const verdict found = judge(*normal_, *checked_, explained_ ? &*explained_ : nullptr);
    const bool has_doubts = std::ranges::any_of(found.findings, &finding::may_be_noise);
    if (!explained_ && (has_other_hosts_ || (has_doubts && starts_left() != 0))) {
      explain(found);
    } else if (found.findings.empty() || stages_to_check().empty()) {
      conclude(found);
      break;
    } else {
      make_stages_run(found);
    }
  }
  evidence_.level = check_level::compared;
  evidence_.starts = command_.starts();
}

}  // namespace medusa::cli
