#include "serialization/evidence_text.hpp"

#include <algorithm>
#include <array>

#include "serialization/chunks.hpp"
#include "serialization/unstaged.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

constexpr const char* no_answers = "no answers were compared";

std::string answers_text(const evidence_record& evidence) {
  if (evidence.answers == 0 && evidence.probe_bytes == 0) return no_answers;
  std::string text = evidence.answers == 0 ? "" : count_text(evidence.answers, "answer");
  if (evidence.probe_bytes != 0) text += (text.empty() ? "" : " and ") + std::string("the probe's output");
  text += " agreed";
  if (evidence.tolerance_millionths != 0) {
    text += fmt::format(", within the noise between normal starts ({:g}% of an answer's largest number)",
                        static_cast<double>(evidence.tolerance_millionths) / 1e4);
  }
  return text;
}

std::vector<std::string> exception_lines(const evidence_record& evidence) {
  std::vector<std::string> lines;
  const auto add = [&](std::uint64_t amount, const std::string& line) {
    if (amount != 0) lines.push_back(line);
  };
  add(evidence.repaired_bytes, fmt::format("repaired: {} that stages leave in earlier memory are saved too",
                                           size_text(evidence.repaired_bytes)));
  add(evidence.harmless_bytes, fmt::format("harmless: {} of memory differed, and changed no answer",
                                           size_text(evidence.harmless_bytes)));
  add(evidence.noisy_bytes + evidence.noisy_answers,
      fmt::format("noise: {} of memory and {} differ between normal starts, and count as not compared",
                  size_text(evidence.noisy_bytes), count_text(evidence.noisy_answers, "answer")));
  constexpr std::size_t most_named = 10;
  for (std::size_t i = 0; i < std::min(most_named, evidence.noisy_values.size()); ++i) {
    lines.push_back(fmt::format("noise: {} differs from start to start on the host, and is not compared",
                                printable(evidence.noisy_values[i].name)));
  }
  if (evidence.noisy_values.size() > most_named)
    lines.push_back(fmt::format("... and {} more like these", evidence.noisy_values.size() - most_named));
  return lines;
}

}  // namespace

graph_reach reach_of(const stage_entry& stage, std::size_t graph) {
  return graph < stage.reached.size() ? static_cast<graph_reach>(stage.reached[graph]) : graph_reach::none;
}

graph_coverage coverage_of(const index_record& index) {
  graph_coverage coverage;
  for (const rank_record& rank : index.ranks) {
    for (const stage_entry& stage : rank.stages) {
      if (!is_saved(stage)) continue;
      coverage.saved += stage.graphs;
      for (std::size_t graph = 0; graph < stage.reached.size(); ++graph) {
        coverage.by_answers += reach_of(stage, graph) == graph_reach::answers ? 1 : 0;
        coverage.by_replays += reach_of(stage, graph) == graph_reach::replay ? 1 : 0;
      }
    }
  }
  return coverage;
}

const char* code_of(check_level level) {
  return std::array{"not_recorded", "unchecked", "compared"}.at(static_cast<std::size_t>(level));
}

const char* code_of(graph_reach reach) {
  return std::array{"none", "answers", "replay"}.at(static_cast<std::size_t>(reach));
}

std::string evidence_clause(const index_record& index) {
  const evidence_record& evidence = index.evidence;
  if (evidence.level == check_level::unchecked)
    return fmt::format("the archive is unchecked (--no-check), so {}", no_answers);
  if (evidence.level == check_level::not_recorded)
    return fmt::format("the archive is from a release that kept no evidence, so {}", no_answers);
  const graph_coverage coverage = coverage_of(index);
  if (evidence.answers == 0 && evidence.probe_bytes == 0) {
    return fmt::format("{} at capture, and replays reached {} of {}", no_answers, coverage.by_replays,
                       count_text(coverage.saved, "graph"));
  }
  return fmt::format("answers at capture reached {} of {}", coverage.by_answers,
                     count_text(coverage.saved, "graph"));
}

std::vector<std::string> evidence_lines(const index_record& index) {
  const evidence_record& evidence = index.evidence;
  if (evidence.level != check_level::compared) return {evidence_clause(index)};
  if (unstaged::is_in(index))
    return {"each start compares these graphs with the program's own; at capture, " + answers_text(evidence)};
  const graph_coverage coverage = coverage_of(index);
  std::vector<std::string> lines{
      fmt::format("compared a normal and a restored start, in {}", count_text(evidence.starts, "start")),
      fmt::format("state: {} of memory in {} and {}, the attributes of {}, and {} read back agreed",
                  size_text(evidence.memory_bytes), count_text(evidence.buffers, "buffer"),
                  count_text(evidence.globals, "global"), count_text(evidence.kernels, "kernel"),
                  count_text(evidence.graphs_read, "graph")),
      "answers: " + answers_text(evidence),
      fmt::format("graphs: answers reached {} of {}", coverage.by_answers,
                  count_text(coverage.saved, "graph"))};
  if (coverage.by_answers != coverage.saved) {
    lines.back() += fmt::format(", replays {} more, and neither reached {}", coverage.by_replays,
                                coverage.saved - coverage.by_answers - coverage.by_replays);
  }
  for (std::string& line : exception_lines(evidence)) lines.push_back(std::move(line));
  return lines;
}

std::vector<std::pair<const char*, std::uint64_t>> evidence_numbers(const index_record& index) {
  const evidence_record& evidence = index.evidence;
  const graph_coverage coverage = coverage_of(index);
  return {{"starts", evidence.starts},
          {"memory_bytes", evidence.memory_bytes},
          {"buffers", evidence.buffers},
          {"globals", evidence.globals},
          {"kernels", evidence.kernels},
          {"graphs", coverage.saved},
          {"graphs_read_back", evidence.graphs_read},
          {"graphs_reached_by_answers", coverage.by_answers},
          {"graphs_reached_by_replays", coverage.by_replays},
          {"answers", evidence.answers},
          {"probe_bytes", evidence.probe_bytes},
          {"tolerance_millionths", evidence.tolerance_millionths},
          {"repaired_bytes", evidence.repaired_bytes},
          {"harmless_bytes", evidence.harmless_bytes},
          {"noisy_bytes", evidence.noisy_bytes},
          {"noisy_answers", evidence.noisy_answers}};
}

}  // namespace medusa
