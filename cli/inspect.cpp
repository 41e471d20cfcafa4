#include "cli/inspect.hpp"

#include <sys/stat.h>

#include <array>
#include <ctime>
#include <set>

#include "cli/output.hpp"
#include "cli/stage_groups.hpp"
#include "cli/unstaged.hpp"
#include "serialization/archive_folder.hpp"
#include "serialization/evidence_text.hpp"
#include "serialization/unstaged.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

void print_header(const archive& opened) {
  const index_record& index = opened.index();
  const stored_sizes sizes = measure(opened);
  const auto row = [](const char* label, const std::string& text) {
    print_line(fmt::format("  {:<10} {}", label, text));
  };
  print_line(opened.path());
  row("made", fmt::format("{} by Medusa {}, in format {}", date_text(index.created), index.medusa_version,
                          archive_format_version));
  for (const auto& [label, text] : origin_rows(opened)) row(label, text);
  if (index.ranks.empty()) return row("size", size_text(opened.file_size()) + ": a start plan alone");
  row("GPU", index.machine.gpu);
  row("driver", index.machine.driver);
  row("addresses", fmt::format("{} at {:#x}", size_text(index.addresses.size), index.addresses.address));
  const double per_node = static_cast<double>(sizes.graphs) / static_cast<double>(std::max(sizes.nodes, 1UL));
  row("size", fmt::format("{}: graphs {}{}, images {}, contents and values {}, other {}",
                          size_text(opened.file_size()), size_text(sizes.graphs),
                          sizes.nodes == 0 ? "" : fmt::format(" ({:.1f} bytes a node)", per_node),
                          size_text(sizes.images), size_text(sizes.contents), size_text(sizes.other)));
  const char* label = "evidence";
  for (const std::string& line : evidence_lines(index)) row(std::exchange(label, ""), line);
}

void print_config(const config_record& config) {
  for (const config_entry& entry : config.entries) {
    print_line(config.from_arguments
                   ? fmt::format("    argument {} = {}", entry.key, in_quotes(entry.value))
                   : fmt::format("    config {} = {}", in_quotes(entry.key), in_quotes(entry.value)));
  }
}

void print_record(const stage_entry& entry, const stage_record& stage) {
  constexpr std::array reaches{"", "; answers reached it", "; it was replayed"};
  std::uint64_t allocated = 0;
  for (const allocation_record& allocation : stage.allocations) allocated += allocation.key.group.size;
  print_line(fmt::format("    needs {}; restores {} ({}); uses {} of {}",
                         count_text(stage.dependencies.size(), "earlier buffer"),
                         count_text(stage.allocations.size(), "allocation"), size_text(allocated),
                         count_text(stage.kernels.size(), "kernel"),
                         count_text(stage.modules.size(), "module")));
  if (entry.inputs != chunk_id{})
    print_line("    restores only while the memory that it may have read is unchanged");
  for (std::size_t i = 0; i < stage.graphs.size(); ++i) {
    const graph_entry& graph = stage.graphs[i];
    print_line(fmt::format("    graph {}: {}{}{}", in_quotes(graph.key), count_text(graph.nodes, "node"),
                           graph.has_collectives ? ", with NCCL calls" : "",
                           reaches.at(static_cast<std::size_t>(reach_of(entry, i)))));
  }
  for (const value_record& value : stage.values) {
    print_line(fmt::format("    value {}: {}", in_quotes(value.key), size_text(value.bytes.size)));
  }
}

void print_rank(const archive& opened, const rank_record& rank, bool lists_all) {
  print_line("");
  print_line(fmt::format("rank {} of {}: {}, capture {:016x}", rank.rank, rank.world_size,
                         count_text(rank.stages.size(), "stage"), rank.capture_id));
  std::vector<stage_brief> briefs;
  briefs.reserve(rank.stages.size());
  for (const stage_entry& entry : rank.stages)
    briefs.push_back(
        {entry.name, is_saved(entry) ? "" : why_it_always_runs(entry), entry.graphs, entry.nodes});
  const std::vector<stage_group> groups = group_stages(briefs, !lists_all);
  chunk_id shown_config;
  for (const stage_group& group : groups) {
    const stage_entry& first = rank.stages[group.members.front()];
    if (!is_saved(first)) {
      print_line("  " + group_text(group));
      continue;
    }
    std::uint64_t microseconds = 0;
    for (const std::size_t member : group.members) microseconds += rank.stages[member].microseconds;
    print_line(fmt::format("  {}; {} took {} to run", group_text(group),
                           group.members.size() == 1 ? "it" : "they",
                           time_text(microseconds, opened.index().machine)));
    const stage_record stage = get_stage(opened, first.record);
    if (stage.config != shown_config &&
        (lists_all || shown_config == chunk_id{} || group.members.size() == 1))
      print_config(get_config(opened, shown_config = stage.config));
    if (group.members.size() == 1) print_record(first, stage);
  }
  if (groups.size() != rank.stages.size()) print_line("  --all lists each of the stages that share a line");
}

void print_text(const std::string& path, const options& chosen) {
  const archive opened(path);
  opened.check_whole();
  const std::vector<const rank_record*> ranks = chosen_ranks(opened, chosen);
  print_header(opened);
  if (const std::optional<plan_record> plan = get_plan(opened)) {
    print_line("");
    for (const std::string& line : plan_lines(*plan, opened.index().machine)) print_line(line);
  }
  const auto print_one = unstaged::is_in(opened.index()) ? print_process : print_rank;
  for (const rank_record* rank : ranks) print_one(opened, *rank, chosen.all);
}

}  // namespace

bool is_folder(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

std::vector<std::string> archives_at(const options& chosen) {
  const std::string& path = chosen.archive;
  if (!is_folder(path)) return {path};
  std::vector<std::string> paths = archives_in(path);
  if (paths.empty()) fail("the folder {} holds no *.medusa file", path);
  if (!chosen.rank) return paths;
  for (const listed_archive& one : list_archives(paths)) {
    if (std::ranges::count(one.index().ranks, *chosen.rank, &rank_record::rank) == 0)
      std::erase(paths, one.file->path());
  }
  if (paths.empty()) fail("{} has no rank {}", path, *chosen.rank);
  return paths;
}

void print_incomplete_captures(const std::string& path) {
  if (!is_folder(path)) return;
  for (const listed_archive& one : list_archives(archives_in(path))) {
    if (one.ranks_lacking == 0) continue;
    print_line(
        fmt::format("{} is part of a capture on several hosts, and the folder lacks {} of that capture",
                    one.file->path(), count_text(one.ranks_lacking, "rank")));
  }
}

std::vector<const rank_record*> chosen_ranks(const archive& opened, const options& chosen) {
  std::vector<const rank_record*> ranks;
  for (const rank_record& rank : opened.index().ranks) {
    if (!chosen.rank || *chosen.rank == rank.rank) ranks.push_back(&rank);
  }
  if (chosen.rank && ranks.empty()) fail("{} has no rank {}", opened.path(), *chosen.rank);
  return ranks;
}

stored_sizes measure(const archive& opened) {
  stored_sizes sizes;
  std::set<chunk_id> counted;
  const auto count = [&](std::uint64_t& total, const std::vector<chunk_id>& ids) {
    for (const chunk_id& id : ids) total += counted.insert(id).second ? opened.stored_size_of(id) : 0;
  };
  for (const rank_record& rank : opened.index().ranks) {
    for (const stage_entry& entry : rank.stages) {
      if (!is_saved(entry)) continue;
      const stage_record stage = get_stage(opened, entry.record);
      sizes.nodes += entry.nodes;
      for (const graph_entry& graph : stage.graphs)
        count(sizes.graphs, {graph.shape, graph.base, graph.body});
      for (const contents_record& contents : stage.contents) count(sizes.contents, {contents.bytes});
      for (const value_record& value : stage.values) count(sizes.contents, value.bytes.pieces);
      for (const module_record& module : stage.modules) {
        for (const blob& part : module.parts) count(sizes.images, part.pieces);
      }
    }
  }
  sizes.other = opened.file_size() - sizes.graphs - sizes.images - sizes.contents;
  return sizes;
}

std::string date_text(std::uint64_t unix_time) {
  const auto seconds = static_cast<std::time_t>(unix_time);
  std::tm parts{};
  std::array<char, 64> text{};
  if (gmtime_r(&seconds, &parts) == nullptr) return "an unknown time";
  std::strftime(text.data(), text.size(), "%Y-%m-%dT%H:%M:%SZ", &parts);
  return text.data();
}

int inspect(const options& chosen) {
  if (chosen.json) return print_json(chosen);
  if (chosen.dot) {
    print_dot(chosen);
    return 0;
  }
  int status = 0;
  const std::vector<std::string> paths = archives_at(chosen);
  const bool is_listed = is_folder(chosen.archive) && !chosen.rank;
  if (is_listed) status = print_listing(chosen.archive, paths);
  if (is_listed && !chosen.all && (paths.size() > 1 || status != 0)) return status;
  for (const std::string& path : paths) {
    if (is_listed || path != paths.front()) print_line("");
    status |= reporting_errors([&] {
      print_text(path, chosen);
      return 0;
    });
  }
  if (!is_listed) print_incomplete_captures(chosen.archive);
  return status;
}

}  // namespace medusa::cli
