// The tables of the paper's artifact other than its TTFT data: Figures 2, 3, 7, 8 and 9, and Table 1.
#include <algorithm>
#include <array>
#include <cstdio>

#include "evaluation/input/readers.hpp"
#include "evaluation/modes.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

const table::names model_names{"model", "", "Unnamed: 0"};
constexpr std::array stage_names{"init_model",    "load_weights", "init_tokenizer",
                                 "init_kv_cache", "warm-up",      "capture_model"};

std::string number_cell(const table& source, const table_row& row, std::string_view name) {
  const std::optional<std::size_t> column = source.find({name});
  return column ? number_text(source.number_or_missing(row, *column)) : "";
}

struct decode_column {
  int batch = 0;
  int tokens = 0;
  bool graphs = false;
};

// Parses a heading of Figure 3, such as "bs8_o338_w/o_graph_(ms)": batch size 8, 338 output tokens, no
// graphs.
std::optional<decode_column> decode_column_of(const std::string& heading) {
  const std::string name = plain_name(heading);
  decode_column found{.graphs = name.ends_with("withgraphms")};
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the widths rule out overflow
  if (std::sscanf(name.c_str(), "bs%6do%6d", &found.batch, &found.tokens) != 2) return std::nullopt;
  return found.tokens > 0 && name.ends_with("graphms") ? std::optional(found) : std::nullopt;
}

// Whether the heading ends in a model's size, as "Qwen-0.5B" does.
bool names_a_model(const std::string& heading) {
  const std::string name = plain_name(heading);
  return name.size() > 2 && name.back() == 'b' &&
         std::isdigit(static_cast<unsigned char>(name[name.size() - 2])) != 0;
}

}  // namespace

bool is_decode_header(const table& source) {
  return std::ranges::any_of(source.header,
                             [](const auto& each) { return decode_column_of(each).has_value(); });
}

bool is_nodes_header(const table& source) {
  return source.find({"mode"}) && std::ranges::any_of(source.header, names_a_model);
}

// Figure 2 gives each model's stages in percent. Figure 8 gives Qwen-4B's in seconds, a row for each mode.
void read_stages(const table& source, reading& into) {
  const bool in_percent = !source.find({"warm-up"});
  for (const table_row& row : source.rows) {
    const std::string& label = into.name_of(source, row, source.column(model_names));
    const std::string model = in_percent ? label : "Qwen-4B";
    std::string mode(in_percent || plain_name(label) == "vllm" ? sync_mode : label);
    if (!in_percent && plain_name(label) == "medusa") mode = restored_mode;
    if (!in_percent && plain_name(label) == "vllmasync") mode = async_mode;
    const std::optional<double> total = source.number_or_missing(row, source.column({"total_load_time"}));
    for (const char* stage : stage_names) {
      if (!source.find({stage})) continue;
      std::optional<double> seconds = source.number_or_missing(row, source.column({stage}));
      if (seconds && in_percent) seconds = total ? std::optional(*seconds * *total / 100) : std::nullopt;
      into.add(stages_sheet, {model, mode, stage, number_text(seconds)});
    }
    const std::optional<double> start = source.number_or_missing(row, source.column({"runtime_time"}));
    into.add(loading_sheet,
             {model, mode, number_text(total), total && start ? number_text(*total + *start) : "", "", ""});
  }
}

// Figure 7 has two tables with the same header and models. The first gives the loading time, and the second
// adds the start of the process. The title tells them apart, or else whether an earlier table had the model.
void read_loading(const table& source, reading& into) {
  constexpr std::array<std::pair<const char*, std::string_view>, 3> columns{
      {{"overall_sync", sync_mode},
       {"overall_async_load", async_mode},
       {"overall_with_load_graph", restored_mode}}};
  std::vector<cells>& rows = into.found.rows[&loading_sheet];
  const bool title_adds_start = plain_name(source.title).find("runtimeinit") != std::string::npos;
  const std::size_t earlier_rows = rows.size();
  for (const table_row& row : source.rows) {
    const std::string& model = into.name_of(source, row, source.column(model_names));
    for (const auto& [name, mode] : columns) {
      const auto [entry, is_new] = into.figure_7_rows.try_emplace({model, mode}, rows.size());
      if (is_new) into.add(loading_sheet, {model, std::string(mode), "", "", "", ""});
      std::string& seconds = rows[entry->second][title_adds_start || entry->second < earlier_rows ? 3 : 2];
      if (!seconds.empty()) source.fail_at(row.line, in_quotes(model) + " is listed twice");
      seconds = number_cell(source, row, name);
    }
  }
}

void read_decode(const table& source, reading& into) {
  for (const table_row& row : source.rows) {
    for (std::size_t i = 0; i < source.header.size(); ++i) {
      const std::optional<decode_column> column = decode_column_of(source.header[i]);
      if (!column) continue;
      const std::optional<double> total = source.number_or_missing(row, i);
      into.add(decode_sheet,
               {into.name_of(source, row, source.column(model_names)), column->graphs ? "yes" : "no",
                number_text(column->batch), "", number_text(column->tokens), number_text(total),
                total ? number_text(*total / column->tokens) : ""});
    }
  }
}

void read_offline(const table& source, reading& into) {
  for (const table_row& row : source.rows) {
    into.add(offline_sheet,
             {into.name_of(source, row, source.column(model_names)), number_cell(source, row, "total_time"),
              number_cell(source, row, "capture_stage"), number_cell(source, row, "analysis_stage"), ""});
  }
}

// Table 1 has a column for each model, and totals below.
void read_nodes(const table& source, reading& into) {
  const std::size_t label = source.column({"mode"});
  const auto row_called = [&](const char* name) {
    const auto row = std::ranges::find_if(source.rows, [&](const table_row& each) {
      return label < each.values.size() && plain_name(each.values[label]) == name;
    });
    return row == source.rows.end() ? nullptr : &*row;
  };
  const table_row* nodes = row_called("cudagraphnodes");
  const table_row* size = row_called("totalsizegb");
  if (nodes == nullptr && size == nullptr)
    source.fail_at(source.header_line, "no row is called cuda_graph_nodes");
  for (std::size_t i = 0; i < source.header.size(); ++i) {
    const std::string& heading = source.header[i];
    const bool is_model =
        names_a_model(heading) || (!heading.empty() && !names_a_total(heading) &&
                                   looks_like_number(source.text(nodes != nullptr ? *nodes : *size, i)));
    if (!is_model) continue;
    into.add(graphs_sheet, {heading, nodes != nullptr ? number_text(source.count_or_missing(*nodes, i)) : "",
                            size != nullptr ? number_text(source.number_or_missing(*size, i)) : "", ""});
  }
}

}  // namespace medusa::eval
