#include <algorithm>

#include "cli/compare.hpp"
#include "cli/output.hpp"
#include "serialization/graph_store.hpp"
#include "serialization/secrets.hpp"
#include "serialization/unstaged.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

// Compares two lists of names, by the first place where they part.
template <typename Element>
void compare_names(const char* noun, const std::vector<Element>& archived, const std::vector<Element>& live,
                   std::string Element::* name) {
  const auto [ours, theirs] = std::ranges::mismatch(archived, live, {}, name, name);
  if (ours == archived.end() && theirs == live.end()) return;
  differ(fmt::format("{} number {}", noun, ours - archived.begin() + 1),
         ours == archived.end() ? "absent" : in_quotes((*ours).*name),
         theirs == live.end() ? "absent" : in_quotes((*theirs).*name));
}

void compare_config(const config_record& archived, const config_record& live) {
  std::map<std::string, std::array<const std::string*, 2>> values;
  for (const config_entry& entry : archived.entries) values[entry.key][0] = &entry.value;
  for (const config_entry& entry : live.entries) values[entry.key][1] = &entry.value;
  const auto text = [](const std::string* value) { return value == nullptr ? "absent" : in_quotes(*value); };
  for (const auto& [key, both] : values) {
    if (both[0] != nullptr && both[1] != nullptr && *both[0] == *both[1]) continue;
    differ(archived.from_arguments ? "argument " + key : "config " + in_quotes(key), text(both[0]),
           text(both[1]));
  }
}

void compare_files(const std::vector<file_record>& archived, const std::vector<file_record>& live) {
  for (const file_record& file : archived) {
    if (std::ranges::find(live, file.id, &file_record::id) == live.end()) {
      fail<difference>("the archive was made with {} ({}), and the command uses another build",
                       in_quotes(file.path), file.id);
    }
  }
}

class archive_comparer {
 public:
  archive_comparer(const archive& archived, const archive& live,
                   const std::function<void(const comparison&)>& after_graph)
      : archived_(archived), live_(live), after_graph_(after_graph) {}

  comparison compare(padding_map* padding) {
    totals_.padding = padding;
    const index_record& ours = archived_.index();
    const index_record& theirs = live_.index();
    if (ours.machine != theirs.machine)
      differ("the machine", machine_text(ours.machine), machine_text(theirs.machine));
    const auto kind = [](const index_record& index) {
      return std::string(unstaged::is_in(index) ? "one with no Medusa calls" : "one with stages");
    };
    expect_same("the program", kind(ours), kind(theirs));
    if (unstaged::is_in(ours)) return compare_processes(ours.ranks, theirs.ranks);
    expect_same("the list of ranks", ranks_text(ours), ranks_text(theirs));
    // A graph's difference tells more than the other config or build that led to it, so graphs come first.
    for_each_stage(&archive_comparer::compare_work);
    for_each_stage(&archive_comparer::compare_conditions);
    return totals_;
  }

 private:
  static std::string ranks_text(const index_record& index) {
    std::string text;
    for (const rank_record& rank : index.ranks) {
      text += fmt::format("{}{} of {}", text.empty() ? "" : ", ", rank.rank, rank.world_size);
    }
    return '[' + text + ']';
  }

  // A start uses such an archive whatever its arguments are, so of the conditions only the program counts.
  comparison compare_processes(const std::vector<rank_record>& archived,
                               const std::vector<rank_record>& live) {
    expect_same("the number of processes", archived.size(), live.size());
    for (std::size_t i = 0; i < archived.size(); ++i) {
      within([&] { return fmt::format("process {}", i); },
             [&] { compare_instantiated(archived[i].stages, live[i].stages); });
    }
    return totals_;
  }

  void compare_instantiated(std::vector<stage_entry> archived, std::vector<stage_entry> live) {
    for (auto* entries : {&archived, &live}) std::erase_if(*entries, std::not_fn(unstaged::is_graph));
    const auto text = [](const stage_entry& entry) {
      return is_saved(entry) ? "saved" : "not saved (" + entry.always_runs + ")";
    };
    std::array<std::vector<file_record>, 2> programs;
    for (std::size_t i = 0; i < std::min(archived.size(), live.size()); ++i) {
      if (is_saved(archived[i]) != is_saved(live[i]))
        differ(fmt::format("graph \"{}\"", i + 1), text(archived[i]), text(live[i]));
      if (!is_saved(archived[i])) continue;
      const stage_record ours = get_stage(archived_, archived[i].record);
      const stage_record theirs = get_stage(live_, live[i].record);
      compare_work(ours, theirs);
      programs = {ours.files, theirs.files};
    }
    expect_same("the number of graphs", archived.size(), live.size());
    compare_files(programs[0], programs[1]);
  }

  void for_each_stage(void (archive_comparer::*compare_records)(const stage_record&, const stage_record&)) {
    for (std::size_t r = 0; r < archived_.index().ranks.size(); ++r) {
      const rank_record& ours = archived_.index().ranks[r];
      const rank_record& theirs = live_.index().ranks[r];
      const auto rank = [&] { return fmt::format("rank {}", ours.rank); };
      within(rank, [&] { compare_names("stage", ours.stages, theirs.stages, &stage_entry::name); });
      for (std::size_t s = 0; s < ours.stages.size(); ++s) {
        const stage_entry& stage = ours.stages[s];
        within([&] { return rank() + ", stage " + in_quotes(stage.name); },
               [&] {
                 if (!are_both_saved(stage, theirs.stages[s])) return;
                 has_same_values_ = stage.values == theirs.stages[s].values;
                 (this->*compare_records)(get_stage(archived_, stage.record),
                                          get_stage(live_, theirs.stages[s].record));
               });
      }
    }
  }

  static bool are_both_saved(const stage_entry& archived, const stage_entry& live) {
    const auto text = [](const stage_entry& stage) {
      return is_saved(stage) ? "saved" : "one that always runs (" + why_it_always_runs(stage) + ")";
    };
    if (is_saved(archived) != is_saved(live)) differ("it", text(archived), text(live));
    return is_saved(archived);
  }

  void compare_work(const stage_record& archived, const stage_record& live) {
    compare_names("graph", archived.graphs, live.graphs, &graph_entry::key);
    const stage_view ours(archived, archived_.index().addresses);
    const stage_view theirs(live, live_.index().addresses);
    for (std::size_t i = 0; i < archived.graphs.size(); ++i) {
      const graph_entry& entry = archived.graphs[i];
      within([&] { return "graph " + in_quotes(entry.key); },
             [&] {
               expect_same("the value of the instantiation flags", entry.instantiate_flags,
                           live.graphs[i].instantiate_flags);
               compare_graphs(archived_graphs_.get(entry, archived), ours,
                              live_graphs_.get(live.graphs[i], live), theirs, totals_);
             });
      after_graph_(totals_);
    }
    compare_names("value", archived.values, live.values, &value_record::key);
    for (std::size_t i = 0; !has_same_values_ && i < archived.values.size(); ++i) {
      if (archived.values[i].bytes.pieces != live.values[i].bytes.pieces) {
        totals_.changed_values.push_back(archived.values[i].key);
      }
    }
  }

  void compare_conditions(const stage_record& archived, const stage_record& live) {
    if (archived.config != live.config) {
      compare_config(without_secrets(get_config(archived_, archived.config)), get_config(live_, live.config));
    }
    compare_files(archived.files, live.files);
  }

  const archive& archived_;
  const archive& live_;
  const std::function<void(const comparison&)>& after_graph_;
  graph_reader archived_graphs_{archived_};
  graph_reader live_graphs_{live_};
  comparison totals_;
  // Of the stage being compared. Its list of values also has its conditions, whose bytes need not repeat.
  bool has_same_values_ = false;
};

}  // namespace

comparison compare_archives(const archive& archived, const archive& live,
                            const std::function<void(const comparison&)>& after_graph, padding_map* padding) {
  return archive_comparer(archived, live, after_graph).compare(padding);
}

}  // namespace medusa::cli
