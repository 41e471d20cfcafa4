#include "cli/unstaged.hpp"

#include <algorithm>

#include "cli/output.hpp"
#include "serialization/unstaged.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

// The key that processes are sorted by: the rank in their environment, their program and their GPU. Processes
// that agree in all three are told apart by their ids, which follow the order in which they were started.
auto place_of(const process_story& story) {
  config_record config;
  std::string program;
  if (const auto saved = std::ranges::find_if(story.stages, is_saved); saved != story.stages.end()) {
    const stage_record record = get_stage(story.journal, saved->record);
    config = get_config(story.journal, record.config);
    if (!record.files.empty()) program = record.files.front().id;
  }
  const std::string rank = unstaged::value_of(config, unstaged::rank_key);
  return std::tuple(rank.size(), rank, program, unstaged::value_of(config, unstaged::device_key),
                    story.process_id);
}

// Logs the first lines that it is given, and then only how many more there were.
class short_list {
 public:
  void add(const std::string& line) {
    if (++count_ <= most_listed) log_line(line);
  }
  void finish() const {
    if (count_ > most_listed) log_line(fmt::format("... and {} more like these", count_ - most_listed));
  }

 private:
  static constexpr std::size_t most_listed = 20;
  std::size_t count_ = 0;
};

std::string graph_name(const rank_record& process, std::size_t number) {
  return fmt::format("graph {}{}", number,
                     process.world_size == 1 ? "" : fmt::format(" of process {}", process.rank));
}

void log_unsaved(const index_record& index) {
  short_list lines;
  for (const rank_record& process : index.ranks) {
    std::size_t number = 0;
    for (const stage_entry& entry : process.stages) {
      number += entry.graphs;
      if (!is_saved(entry))
        lines.add(fmt::format("{} is not saved: {}", graph_name(process, number), entry.always_runs));
    }
  }
  lines.finish();
}

bool was_prepared(const stage_checked& graph) { return graph.outcome == "restored"; }

// Finds the process of the checking start that used this recorded process's graphs. If several chose the same
// record, this returns the one that had the most graphs prepared.
const process_story* counterpart(const rank_record& process, const stories& second) {
  const process_story* best = nullptr;
  for (const process_story& story : second) {
    if (!story.began || story.began->rank != process.rank) continue;
    if (best == nullptr || std::ranges::count_if(story.checked, was_prepared) >
                               std::ranges::count_if(best->checked, was_prepared)) {
      best = &story;
    }
  }
  return best;
}

// What one process gains from prepared graphs. Times are in microseconds: what the recording took to
// instantiate the graphs, and what the checking start took to compare them and take them over.
struct gain {
  std::uint64_t graphs = 0;
  std::uint64_t instantiating = 0;
  std::uint64_t taking = 0;

  [[nodiscard]] std::uint64_t saved() const { return instantiating - std::min(instantiating, taking); }
};

gain check_graphs(const rank_record& process, const stories* second, short_list& lines) {
  const process_story* story = second != nullptr ? counterpart(process, *second) : nullptr;
  gain total;
  std::size_t number = 0;
  for (const stage_entry& entry : process.stages) {
    number += entry.graphs;
    if (!unstaged::is_graph(entry) || !is_saved(entry)) continue;
    const stage_checked* checked =
        story != nullptr && number <= story->checked.size() ? &story->checked[number - 1] : nullptr;
    if (second != nullptr && (checked == nullptr || !was_prepared(*checked))) {
      lines.add(fmt::format("{} was not prepared in the second start: {}", graph_name(process, number),
                            checked != nullptr ? checked->message
                            : story != nullptr ? "that start ended before it"
                                               : "no process was told apart as this one. Set RANK for each"));
      continue;
    }
    ++total.graphs;
    total.instantiating += entry.microseconds;
    total.taking += checked != nullptr ? checked->microseconds : 0;
  }
  return total;
}

}  // namespace

std::string processes_text(std::size_t count) {
  return fmt::format("{} process{}", count, count == 1 ? "" : "es");
}

std::vector<const process_story*> number_processes(stories& recorded) {
  std::vector<std::pair<decltype(place_of(recorded.front())), process_story*>> sorted;
  for (process_story& story : recorded) {
    if (!story.stages.empty()) sorted.emplace_back(place_of(story), &story);
  }
  if (sorted.empty()) {
    fail(
        "nothing was recorded: no process began a stage, or instantiated a graph without calling Medusa. "
        "Whatever starts the program must pass on LD_PRELOAD and MEDUSA_JOURNAL");
  }
  std::ranges::sort(sorted);
  const process_began first = *sorted.front().second->began;
  std::vector<const process_story*> processes;
  for (const auto& [place, story] : sorted) {
    process_began& began = *story->began;
    if (began.machine != first.machine) {
      fail("an archive is for one kind of machine, and the command used both {} and {}",
           machine_text(first.machine), machine_text(began.machine));
    }
    if (began.addresses != first.addresses) fail("the command's processes have different address ranges");
    began.rank = processes.size();
    began.world_size = sorted.size();
    began.capture_id = first.capture_id;
    processes.push_back(story);
  }
  return processes;
}

void require_usable_graphs(const index_record& index) {
  for (const rank_record& process : index.ranks) {
    if (std::ranges::any_of(process.stages, is_saved)) return;
  }
  log_unsaved(index);
  fail("nothing usable was recorded: no graph and no kernel can be saved");
}

void check_second_start(const stories& second) {
  if (second.empty())
    fail("the second start instantiated no graph. The command must start the same way each time");
  for (const process_story& story : second) {
    for (const stage_checked& graph : story.checked) {
      if (graph.outcome == "miss" && !graph.reason.starts_with("graph_"))
        fail("the second start could not use the archive ({}): {}", graph.reason, graph.message);
    }
  }
}

void log_graphs(const index_record& index, const stories* second) {
  std::uint64_t graphs = 0;
  std::uint64_t saved = 0;
  std::uint64_t nodes = 0;
  for (const rank_record& process : index.ranks) {
    for (const stage_entry& entry : process.stages) {
      graphs += entry.graphs;
      saved += is_saved(entry) ? entry.graphs : 0;
      nodes += entry.nodes;
    }
  }
  log_line(fmt::format("the program makes no Medusa calls: saved {} of the {} that it instantiated, with {}",
                       saved, count_text(graphs, "graph"), count_text(nodes, "node")));
  log_unsaved(index);

  // Processes start in parallel, so their savings do not add up. The largest saving is reported.
  short_list lines;
  std::uint64_t prepared = 0;
  gain best;
  for (const rank_record& process : index.ranks) {
    const gain own = check_graphs(process, second, lines);
    prepared += own.graphs;
    if (best.graphs == 0 || own.saved() > best.saved()) best = own;
  }
  lines.finish();
  if (second == nullptr) {
    log_line(fmt::format("time saved: up to {} of instantiating; preparing was not tried",
                         time_text(best.instantiating, index.machine)));
  } else {
    log_line(fmt::format("the second start got {} prepared", count_text(prepared, "graph")));
    log_line(fmt::format("time saved: {}: those took {} to instantiate and {} to compare and hand over",
                         best.saved() == 0 ? "none" : time_text(best.saved()),
                         time_text(best.instantiating, index.machine), time_text(best.taking)));
  }
  log_line(
      "kernels are loaded in the background too. The program's own host code, with its warm-up and capture, "
      "still runs at every start; only stages skip that");
}

void print_process(const archive& opened, const rank_record& process, bool lists_all) {
  constexpr std::ptrdiff_t most_apart = 20;
  print_line("");
  print_line(fmt::format("process {} of {}, with no Medusa calls: {}", process.rank, process.world_size,
                         count_text(std::ranges::count_if(process.stages, unstaged::is_graph), "graph")));
  if (const auto saved = std::ranges::find_if(process.stages, is_saved); saved != process.stages.end()) {
    const stage_record first = get_stage(opened, saved->record);
    for (const file_record& program : first.files) print_line("  program " + in_quotes(program.path));
    for (const config_entry& entry : get_config(opened, first.config).entries) {
      if (!entry.value.empty()) print_line(fmt::format("  {} {}", entry.key, in_quotes(entry.value)));
    }
  }
  const bool folds = !lists_all && std::ranges::count_if(process.stages, unstaged::is_graph) > most_apart;
  stage_entry folded;
  std::size_t number = 0;
  for (const stage_entry& entry : process.stages) {
    if (!unstaged::is_graph(entry)) continue;
    const std::string key = in_quotes(std::to_string(++number));
    if (!is_saved(entry)) {
      print_line(fmt::format("  graph {} is not saved: {}", key, why_it_always_runs(entry)));
      continue;
    }
    if (folds) {
      ++folded.graphs;
      folded.nodes += entry.nodes;
      folded.microseconds += entry.microseconds;
      continue;
    }
    const stage_record record = get_stage(opened, entry.record);
    print_line(fmt::format("  graph {}: {}; uses {} of {}, and {}; it took {} to instantiate", key,
                           count_text(entry.nodes, "node"), count_text(record.kernels.size(), "kernel"),
                           count_text(record.modules.size(), "module"),
                           count_text(record.dependencies.size(), "buffer"),
                           time_text(entry.microseconds, opened.index().machine)));
  }
  if (folded.graphs == 0) return;
  print_line(fmt::format("  {} saved, with {}; instantiating took {}. --all lists each",
                         count_text(folded.graphs, "graph"), count_text(folded.nodes, "node"),
                         time_text(folded.microseconds, opened.index().machine)));
}

}  // namespace medusa::cli
