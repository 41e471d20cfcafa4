#include <algorithm>

#include "cli/inspect.hpp"
#include "cli/node_text.hpp"
#include "cli/output.hpp"
#include "serialization/graph_store.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

using lines = std::vector<std::string>;

// Graphviz gives meaning to quotes, backslashes and HTML entities in a label.
std::string label(const lines& text) {
  constexpr std::size_t longest = 240;
  std::string result = "label=\"";
  for (const std::string& line : text) {
    if (&line != text.data()) result += "\\n";
    for (const char each : printable(line.substr(0, longest))) {
      if (each == '"' || each == '\\') result += '\\';
      result += each;
      if (each == '&') result += "amp;";
    }
    if (line.size() > longest) result += "...";
  }
  return result + '"';
}

struct describer {
  const stage_record& stage;

  [[nodiscard]] std::string text(const place& where) const {
    if (where.global == 0) return fmt::format("{:#x}", where.address);
    return fmt::format("{} + {}", stage.globals[where.global - 1].name, where.address);
  }

  lines operator()(const empty_node&) const { return {"empty"}; }
  lines operator()(const child_node&) const { return {"child graph"}; }

  lines operator()(const kernel_node& kernel) const {
    return {stage.kernels[kernel.kernel].name,
            fmt::format("grid {}, block {}, shared {}", dimensions_text(kernel.grid),
                        dimensions_text(kernel.block), size_text(kernel.shared_bytes))};
  }

  lines operator()(const copy_node& copy) const {
    return {fmt::format("copy {}x{}x{} bytes", copy.width, copy.height, copy.depth),
            fmt::format("{} to {}", text(copy.from.base), text(copy.to.base))};
  }

  lines operator()(const fill_node& fill) const {
    return {fmt::format("fill {}x{} elements of {}", fill.width, fill.height, size_text(fill.element_size)),
            fmt::format("{} with {:#x}", text(fill.to), fill.value)};
  }

  lines operator()(const event_node& event) const {
    const std::string& name = stage.events[event.event].name;
    return {fmt::format("{} event {}", event.waits ? "wait for" : "record",
                        name.empty() ? std::to_string(event.event) : name)};
  }

  lines operator()(const collective_node& group) const {
    lines result;
    for (const collective_call& call : group.calls) {
      result.push_back(
          fmt::format("{} of {}", operation_name(call.operation), count_text(call.count, "element")));
    }
    return result;
  }
};

// A child graph is a box of its own, to which its node points.
void add_graph(std::string& out, const graph& drawn, const stage_record& stage, const std::string& prefix) {
  for (std::size_t i = 0; i < drawn.nodes.size(); ++i) {
    const std::string name = fmt::format("{}{}", prefix, i);
    out += fmt::format("  {} [{}];\n", name, label(std::visit(describer{stage}, drawn.nodes[i])));
    const auto* parent = std::get_if<child_node>(&drawn.nodes[i]);
    if (parent == nullptr || parent->child.front().nodes.empty()) continue;
    out += fmt::format("  subgraph cluster_{} {{\n  label=\"\";\n", name);
    add_graph(out, parent->child.front(), stage, name + '_');
    out += fmt::format("  }}\n  {0} -> {0}_0 [style=dotted, lhead=cluster_{0}];\n", name);
  }
  for (const edge& each : drawn.edges) {
    const std::string data = edge_data_text(each);
    out += fmt::format("  {0}{1} -> {0}{2}{3};\n", prefix, each.from, each.to,
                       data.empty() ? "" : " [style=dashed, " + label({data}) + "]");
  }
}

}  // namespace

void print_dot(const options& chosen) {
  const std::vector<std::string> paths = archives_at(chosen);
  if (paths.size() > 1)
    fail("{} holds {} archives. Name one, such as {}, or give --rank", chosen.archive, paths.size(),
         paths.front());
  const archive opened(paths.front());
  for (const rank_record* rank : chosen_ranks(opened, chosen)) {
    for (const stage_entry& entry : rank->stages) {
      if (!is_saved(entry) || entry.graphs == 0) continue;
      const stage_record stage = get_stage(opened, entry.record);
      const auto found = std::ranges::find(stage.graphs, *chosen.dot, &graph_entry::key);
      if (found == stage.graphs.end()) continue;
      std::string out = fmt::format(
          "digraph medusa {{\n  {};\n  compound=true;\n  node [shape=box];\n",
          label({found->key, entry.name.empty() ? fmt::format("process {}", rank->rank)
                                                : fmt::format("rank {}, stage {}", rank->rank, entry.name)}));
      add_graph(out, graph_reader(opened).get(*found, stage), stage, "n");
      return print(out + "}\n");
    }
  }
  fail("{} has no graph {}. `medusa inspect` without --dot lists the keys", opened.path(),
       in_quotes(*chosen.dot));
}

}  // namespace medusa::cli
