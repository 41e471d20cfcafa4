#include "cli/verdict.hpp"

#include <cuda.h>

#include <algorithm>
#include <cmath>
#include <list>

#include "cli/probe.hpp"
#include "evidence/stage_watch.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

// What the answers of all ranks, and the probe, have shown.
struct answers_summary {
  bool all_agree = true;
  bool ran_eager_paths = false;
};

// A restore may raise a limit to what its graphs need, which takes nothing away from the program.
bool serves_as_well(const function_attribute& normal, const function_attribute& restored) {
  const bool is_limit = normal.attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
                        normal.attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
  return is_limit ? restored.value >= normal.value : restored.value == normal.value;
}

bool varies(const graph_replayed& replay) {
  return std::ranges::adjacent_find(replay.outputs, std::not_equal_to()) != replay.outputs.end();
}

class rank_judge {
 public:
  rank_judge(const checked_rank& rank, const explanation* explained, verdict& result)
      : rank_(rank),
        normal_(*rank.normal),
        restored_(*rank.restored),
        number_(normal_.began->rank),
        stages_(rank, explained != nullptr ? explained->watched->rank(number_) : nullptr),
        result_(result) {
    if (explained == nullptr) return;
    has_explanation_ = true;
    tolerance_ = explained->between_normal_starts.tolerance;
    const std::map<std::uint32_t, rank_noise>& all = explained->between_normal_starts.ranks;
    if (all.contains(number_)) noise_ = all.at(number_);
  }

  void judge_answers(answers_summary& summary) {
    for (const auto& [key, answer] : normal_.answers) {
      const double measured = deviation(normal_, answer, restored_);
      const auto theirs = restored_.answers.find(key);
      const std::vector<digest> graphs =
          theirs != restored_.answers.end() ? theirs->second.graphs : std::vector<digest>();
      if (noise_.answers.contains(key)) {
        ++result_.evidence.noisy_answers;
        continue;
      }
      summary.ran_eager_paths |= answer.is_eager;
      answered_.insert(graphs.begin(), graphs.end());
      if (measured <= tolerance_) {
        ++result_.evidence.answers;
        if (measured != 0) result_.evidence.tolerance_millionths = std::ceil(tolerance_ * 1e6);
      } else {
        summary.all_agree = false;
        const std::string amount =
            std::isfinite(measured) ? fmt::format(" by {:.3g}% of its largest number", measured * 100) : "";
        answer_differs(fmt::format("answer {}{} differed{}", in_quotes(key), on_rank(normal_), amount),
                       graphs)
            .may_be_noise =
            !has_explanation_ || measured <= tolerance_cap || answer.type == answer_type::bytes;
      }
    }
    for (const auto& [key, answer] : restored_.answers) {
      if (normal_.answers.contains(key)) continue;
      summary.all_agree = false;
      answer_differs(fmt::format("answer {}{} was given only", in_quotes(key), on_rank(normal_)),
                     answer.graphs);
    }
  }

  void probe_differs(const std::string& outputs) {
    answer_differs(fmt::format("the probe's output differed ({})", outputs), restored_.launched_by_probe);
  }

  // Call once the answers of all ranks have been judged.
  void judge_the_rest(const answers_summary& summary) {
    const evidence_record& evidence = result_.evidence;
    if (evidence.probe_bytes != 0)
      answered_.insert(restored_.launched_by_probe.begin(), restored_.launched_by_probe.end());
    // A rank that gives no answers of its own takes part in those of the others.
    if (evidence.answers != 0 && normal_.answers.empty())
      answered_.insert(restored_.launched_until_ready.begin(), restored_.launched_until_ready.end());
    judge_completeness();
    if (normal_.state && restored_.state) {
      judge_memory(summary);
      judge_kernels();
    }
    std::vector<std::vector<std::uint64_t>>& reached = result_.reached.emplace_back(normal_.stages.size());
    for (const auto& [number, stage] : stages_.restored()) {
      for (const std::string& key : stage.graphs) {
        judge_graph(number, key);
        const graph_reach reach =
            answered_.contains(digest_of(key)) ? graph_reach::answers : judge_replay(number, key);
        reached[number].push_back(static_cast<std::uint64_t>(reach));
      }
      judge_inputs(number);
      if (!stage.lost.empty()) result_.stages_with_losses.insert(number);
    }
    for (const stage_changes& changes : normal_.changes)
      result_.evidence.repaired_bytes += rank_.restores(changes.stage) ? changes.repaired_bytes : 0;
  }

 private:
  finding& add(std::string reason, stage_set stages, bool is_traced, bool may_be_noise = false) {
    return result_.findings.emplace_back(
        finding{number_, std::move(reason), may_be_noise, std::move(stages), is_traced});
  }

  finding& answer_differs(const std::string& what, const std::vector<digest>& graphs) {
    return add(
        what +
            " when it was restored. Save the host state that it sets as a value, or set that outside the "
            "stage",
        stages_.owners_of(graphs), false, true);
  }

  void judge_completeness() {
    for (const process_story* story : {&normal_, &restored_}) {
      for (const std::string& failure : story->evidence_failures) add(failure + on_rank(normal_), {}, false);
    }
    if (normal_.state && !restored_.state && restored_.evidence_failures.empty())
      add(fmt::format("only the normal start became ready{}, so memory could not be compared",
                      on_rank(normal_)),
          {}, false);
    for (const stage_objection& objection : normal_.objections) {
      if (rank_.restores(objection.stage)) add(objection.reason, {objection.stage}, true);
    }
  }

  [[nodiscard]] bool can_be_excused(const area_seen& block, const answers_summary& summary) const {
    const auto was_answered = [&](const std::string& key) { return answered_.contains(digest_of(key)); };
    return summary.ran_eager_paths && block.kind == area_kind::buffer &&
           std::ranges::all_of(stages_.users_of(block.holder_address), [&](std::uint32_t user) {
             return std::ranges::all_of(stages_.restored().at(user).graphs, was_answered);
           });
  }

  void judge_memory(const answers_summary& summary) {
    memory_comparison memory = compare_memory(*normal_.state, *restored_.state);
    evidence_record& evidence = result_.evidence;
    evidence.memory_bytes += memory.agreeing_bytes;
    evidence.buffers += memory.buffers;
    evidence.globals += memory.globals;
    with_pointers_ = std::move(memory.with_pointers);
    std::map<std::pair<std::uint64_t, area_kind>, bool> excusable;  // by the holder's address
    for (area_seen& block : memory.differing) {
      const auto [known, is_new] = excusable.try_emplace({block.holder_address, block.kind});
      if (is_new) known->second = can_be_excused(block, summary);
      if (known->second && summary.all_agree) {
        evidence.harmless_bytes += block.span.size;
        continue;
      }
      if (known->second) {
        result_.excusable[number_].push_back(std::move(block));
        continue;
      }
      // What a stage changes is its effect, even if it comes out differently each time.
      const stage_set changing = stages_.with(&stage_map::stage::lost, block.span);
      if (changing.empty() && any_overlaps(noise_.blocks, block.span)) {
        evidence.noisy_bytes += block.span.size;
      } else {
        memory_differs(std::move(block), changing);
      }
    }
  }

  void memory_differs(area_seen block, stage_set causes) {
    std::string reason = why_a_change_matters(block);
    const bool may_be_noise = causes.empty();
    if (causes.empty()) {
      causes = stages_.with(&stage_map::stage::saved, block.span);
      if (block.stage_id != 0 && rank_.restores(block.stage_id - 1)) causes.insert(block.stage_id - 1);
      reason = fmt::format(
          "{}{} differed when it was restored. Save the host state that it sets as a value, or, if nothing "
          "reads that memory, mark it as scratch",
          block.description, on_rank(normal_));
    }
    const bool is_traced = !causes.empty();
    add(std::move(reason), std::move(causes), is_traced, may_be_noise).block = std::move(block);
  }

  // The restored start has read the same kernels, in the same order.
  void judge_kernels() {
    for (std::size_t i = 0; i < normal_.state->kernels.size(); ++i) {
      const kernel_seen& normal = normal_.state->kernels[i];
      const kernel_seen& restored = restored_.state->kernels.at(i);
      const stage_set users = stages_.users_of(normal);
      // Whoever loads the missing module later also sets these attributes, unless a stage did.
      if (restored.kernel.attributes.empty() && users.empty()) continue;
      if (std::ranges::equal(normal.kernel.attributes, restored.kernel.attributes, serves_as_well)) {
        ++result_.evidence.kernels;
        continue;
      }
      add(fmt::format("kernel {}{} had other attributes when it was restored. Set them outside the stage",
                      in_quotes(normal.kernel.name), on_rank(normal_)),
          users, false);
    }
  }

  void judge_graph(std::uint32_t stage, const std::string& key) {
    const auto normal = normal_.graphs.find(digest_of(key));
    const auto restored = restored_.graphs.find(digest_of(key));
    if (normal == normal_.graphs.end()) return;
    if (restored != restored_.graphs.end() && (normal->second.exact == restored->second.exact ||
                                               normal->second.portable == restored->second.portable)) {
      ++result_.evidence.graphs_read;
      return;
    }
    add(fmt::format(
            "graph {}{} was not the program's own when it was restored and read back. That is a fault "
            "in Medusa or the driver: please report it",
            in_quotes(key), on_rank(normal_)),
        {stage}, true);
  }

  graph_reach judge_replay(std::uint32_t stage, const std::string& key) {
    const digest graph = digest_of(key);
    if (!normal_.replays.contains(graph) || !restored_.replays.contains(graph)) return graph_reach::none;
    const graph_replayed& normal = normal_.replays.at(graph);
    const graph_replayed& restored = restored_.replays.at(graph);
    if (wrote_the_same(normal, restored))
      return normal.outputs.front() == digest{} ? graph_reach::none : graph_reach::replay;
    if (varies(normal) || varies(restored) || noise_.replay_outputs.contains(graph)) return graph_reach::none;
    // Inputs that differ explain the outputs, unless normal starts write the same from inputs that differ
    // too.
    const bool has_faulted = restored.outputs.empty();
    if (!has_faulted && !read_the_same(normal, restored) && has_explanation_ &&
        !noise_.replay_inputs.contains(graph))
      return graph_reach::none;
    add(fmt::format("a replay of graph {}{} {} when it was restored. Either it reads scratch before writing "
                    "it or has an encoded pointer, or Medusa or the driver has built it wrongly",
                    in_quotes(key), on_rank(normal_), has_faulted ? "faulted" : "wrote other bytes"),
        {stage}, has_faulted || read_the_same(normal, restored), true);
    return graph_reach::none;
  }

  // An input that differs between the two starts cannot be checked in a later one, so there must be a reason
  // to think that the stage's result does not depend on the difference.
  [[nodiscard]] bool can_be_left_out(const memory_span& block, std::uint32_t stage) const {
    const stage_set losing = stages_.with(&stage_map::stage::lost, block);
    const bool is_leftover = !losing.empty() && *losing.begin() < stage;
    const bool is_overwritten =
        any_overlaps(stages_.restored().at(stage).saved, block) && !any_overlaps(noise_.blocks, block);
    return is_leftover || is_overwritten || any_overlaps(with_pointers_, block);
  }

  void judge_inputs(std::uint32_t number) {
    for (const std::uint64_t changed : rank_.results[number]->changed_inputs) {
      const input_seen& input = normal_.inputs[number].at(changed / most_blocks);
      // An input with no span is pinned memory that the stage copied from, and may have filled itself.
      if (!input.is_required &&
          (input.span.size == 0 || can_be_left_out(block_of(input.span, changed % most_blocks), number)))
        continue;
      add(fmt::format(
              "what it saves may come from {}{}, which held something else in the checking start. Do "
              "that work outside the stage, or mark that memory as scratch if it is never initialised",
              input.description, on_rank(normal_)),
          {number}, true);
      return;
    }
  }

  const checked_rank& rank_;
  const process_story& normal_;
  const process_story& restored_;
  std::uint32_t number_;
  stage_map stages_;
  verdict& result_;
  bool has_explanation_ = false;
  rank_noise noise_;
  double tolerance_ = 0;
  std::set<digest> answered_;  // the graphs that answers launched, unless those were noise
  std::set<memory_span> with_pointers_;
};

}  // namespace

verdict judge(const recording& normal, const checked_start& checked, const explanation* explained) {
  verdict result;
  answers_summary summary;
  std::list<rank_judge> ranks;
  for (const checked_rank& rank : checked.ranks)
    ranks.emplace_back(rank, explained, result).judge_answers(summary);
  if (normal.start.probe_output == checked.start.probe_output) {
    result.evidence.probe_bytes = normal.start.probe_output.size();
  } else {
    summary.all_agree = false;
    for (rank_judge& rank : ranks)
      rank.probe_differs(first_difference(normal.start.probe_output, checked.start.probe_output));
  }
  for (rank_judge& rank : ranks) rank.judge_the_rest(summary);
  return result;
}

}  // namespace medusa::cli
