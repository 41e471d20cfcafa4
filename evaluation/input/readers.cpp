#include "evaluation/input/readers.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>

#include "evaluation/embedded.hpp"
#include "evaluation/json.hpp"
#include "evaluation/modes.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

namespace fs = std::filesystem;

const table::names model_names{"model", "", "Unnamed: 0"};
constexpr std::array stage_names{"init_model",    "load_weights", "init_tokenizer",
                                 "init_kv_cache", "warm-up",      "capture_model"};

std::string number_cell(const table& source, const table_row& row, std::string_view name) {
  const std::optional<std::size_t> column = source.find({name});
  return column ? number_text(source.number_or_missing(row, *column)) : "";
}

void add(reading& into, const sheet& kind, cells row) {
  row.push_back(into.quoted);
  into.found.rows[&kind].push_back(std::move(row));
}

// Figure 2 gives each model's stages in percent. Figure 8 gives Qwen-4B's in seconds, a row for each mode.
void read_stages(const table& source, reading& into) {
  const bool in_percent = !source.find({"warm-up"});
  for (const table_row& row : source.rows) {
    const std::string& label = source.text(row, source.column(model_names));
    const std::string model = in_percent ? label : "Qwen-4B";
    std::string mode(in_percent || label == "vLLM" ? sync_mode : label);
    if (!in_percent && label == "Medusa") mode = restored_mode;
    if (!in_percent && label == "vLLM+async") mode = async_mode;
    const std::optional<double> total = source.number_or_missing(row, source.column({"total_load_time"}));
    for (const char* stage : stage_names) {
      if (!source.find({stage})) continue;
      std::optional<double> seconds = source.number_or_missing(row, source.column({stage}));
      if (seconds && in_percent) seconds = total ? std::optional(*seconds * *total / 100) : std::nullopt;
      add(into, stages_sheet, {model, mode, stage, number_text(seconds)});
    }
    const std::optional<double> start = source.number_or_missing(row, source.column({"runtime_time"}));
    add(into, loading_sheet,
        {model, mode, number_text(total), total && start ? number_text(*total + *start) : "", "", ""});
  }
}

// Figure 7 has two tables with one header. The second adds process start.
void read_loading(const table& source, reading& into) {
  constexpr std::array<std::pair<const char*, std::string_view>, 3> columns{
      {{"overall_sync", sync_mode},
       {"overall_async_load", async_mode},
       {"overall_with_load_graph", restored_mode}}};
  std::vector<cells>& rows = into.found.rows[&loading_sheet];
  const bool adds_start = !rows.empty() || plain_name(source.title).find("runtimeinit") != std::string::npos;
  for (const table_row& row : source.rows) {
    const std::string& model = source.text(row, source.column(model_names));
    for (const auto& [name, mode] : columns) {
      const std::string_view wanted = mode;
      auto same = std::ranges::find_if(
          rows, [&](const cells& each) { return each[0] == model && each[1] == wanted; });
      if (same == rows.end())
        same = rows.insert(same, {model, std::string(mode), "", "", "", "", into.quoted});
      (*same)[adds_start ? 3 : 2] = number_cell(source, row, name);
    }
  }
}

struct decode_column {
  int batch = 0;
  int tokens = 0;
  bool graphs = false;
};

// "bs8_o338_w/o_graph_(ms)"
std::optional<decode_column> decode_column_of(const std::string& heading) {
  const std::string name = plain_name(heading);
  decode_column found{.graphs = name.ends_with("withgraphms")};
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the widths rule out overflow
  if (std::sscanf(name.c_str(), "bs%6do%6d", &found.batch, &found.tokens) != 2) return std::nullopt;
  return found.tokens > 0 && name.ends_with("graphms") ? std::optional(found) : std::nullopt;
}

void read_decode(const table& source, reading& into) {
  for (const table_row& row : source.rows) {
    for (std::size_t i = 0; i < source.header.size(); ++i) {
      const std::optional<decode_column> column = decode_column_of(source.header[i]);
      if (!column) continue;
      const std::optional<double> total = source.number_or_missing(row, i);
      add(into, decode_sheet,
          {source.text(row, source.column(model_names)), column->graphs ? "yes" : "no",
           number_text(column->batch), "", number_text(column->tokens), number_text(total),
           total ? number_text(*total / column->tokens) : ""});
    }
  }
}

void read_offline(const table& source, reading& into) {
  for (const table_row& row : source.rows) {
    add(into, offline_sheet,
        {source.text(row, source.column(model_names)), number_cell(source, row, "total_time"),
         number_cell(source, row, "capture_stage"), number_cell(source, row, "analysis_stage"), ""});
  }
}

// Table 1 has a column for each model, and totals below.
void read_nodes(const table& source, reading& into) {
  const std::size_t label = source.column({"mode"});
  const auto cell = [&](const char* name, std::size_t column) {
    const auto row = std::ranges::find_if(source.rows, [&](const table_row& each) {
      return label < each.values.size() && plain_name(each.values[label]) == name;
    });
    return row == source.rows.end() ? "" : number_text(source.number_or_missing(*row, column));
  };
  for (std::size_t i = 0; i < source.header.size(); ++i) {
    if (i != label)
      add(into, graphs_sheet, {source.header[i], cell("cudagraphnodes", i), cell("totalsizegb", i), ""});
  }
}

// Our files in other people's columns state their origin in a cell that has room for it.
std::string origin_in_columns(const sheet& kind, cells& row, const std::string& quoted) {
  if (&kind == &allreduce_sheet) {
    const bool is_emulated = plain_name(row[2]).find("emulated") != std::string::npos;
    if (row[0] != "Medusa") return fmt::format("{} ({})", quoted, row[2]);
    return fmt::format("{} on {}", is_emulated ? "emulated" : "measured", row[2]);
  }
  const std::size_t open =
      &kind == &latency_sheet && row[6].ends_with(']') ? row[6].find(" [") : std::string::npos;
  if (open == std::string::npos) return quoted;
  std::string origin = row[6].substr(open + 2, row[6].size() - open - 3);
  row[6].resize(open);
  return origin;
}

void read_sheet(const sheet& kind, const table& source, reading& into) {
  std::vector<std::optional<std::size_t>> places;
  places.reserve(kind.columns.size());
  for (const sheet::column& each : kind.columns) {
    places.push_back(places.size() < kind.keys ? source.column({each.name}) : source.find({each.name}));
  }
  for (const table_row& row : source.rows) {
    cells values(places.size());
    for (std::size_t i = 0; i < places.size(); ++i) {
      if (!places[i]) continue;
      values[i] = kind.columns[i].is_number ? number_text(source.number_or_missing(row, *places[i]))
                                            : source.text(row, *places[i]);
    }
    if (values.back().empty()) values.back() = origin_in_columns(kind, values, into.quoted);
    into.found.rows[&kind].push_back(std::move(values));
  }
}

using table_reader = std::function<void(const table&, reading&)>;

table_reader reader_for(const table& source) {
  const auto has = [&](table::names all) {
    return std::ranges::all_of(all, [&](std::string_view name) { return source.find({name}).has_value(); });
  };
  if (has({"TTFT", "TTFT-CDF"})) return read_cdf;
  if (has({"p99_error", "reference_origin"})) return [](const table&, reading&) {};  // it is worked out anew
  if (has({"TTFT_99"}) || has({"ttft_p99"})) return read_summary;
  if (has({"series", "ttft_s"})) return read_requests;
  if (has({"load_weights", "capture_model"})) return read_stages;
  if (has({"overall_sync"})) return read_loading;
  if (has({"analysis_stage", "capture_stage"})) return read_offline;
  if (has({"arrival_s", "prompt_tokens"})) {
    return [](const table& trace, reading& into) {
      into.found.notes.push_back(
          fmt::format("{} is a trace of {}, with no results: `medusa eval simulate --trace` runs it",
                      trace.path, count_text(trace.rows.size(), "request")));
    };
  }
  if (std::ranges::any_of(source.header,
                          [](const auto& each) { return decode_column_of(each).has_value(); })) {
    return read_decode;
  }
  for (const sheet* kind : all_sheets()) {
    const auto known =
        std::count_if(kind->columns.begin(), kind->columns.begin() + static_cast<std::ptrdiff_t>(kind->keys),
                      [&](const sheet::column& each) { return has({each.name}); });
    // A wide header that lacks a column or two is still this kind, and the error then names the column.
    if (static_cast<std::size_t>(known) >= std::min<std::size_t>(kind->keys, 6)) {
      return [kind](const table& found, reading& into) { read_sheet(*kind, found, into); };
    }
  }
  const auto is_model = [](const std::string& each) {
    const std::string name = plain_name(each);
    return name.size() > 2 && name.back() == 'b' &&
           std::isdigit(static_cast<unsigned char>(name[name.size() - 2])) != 0;
  };
  if (has({"mode"}) && std::ranges::any_of(source.header, is_model)) return read_nodes;
  return nullptr;
}

void for_each_line(std::string_view text, const std::function<void(std::size_t, std::string_view)>& take) {
  for (std::size_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    take(number, line);
  }
}

// One JSON object for each start, with French keys. A time means little unless the answers are right, so
// each run's are compared with the first run's.
void read_runs(const std::string& path, std::string_view text, reading& into) {
  std::optional<json_document> first;
  for_each_line(text, [&](std::size_t number, std::string_view line) {
    const bool is_title = !first && line.find('{') == std::string_view::npos;
    if (is_title || line.find_first_not_of(" \t`") == std::string_view::npos) return;
    try {
      const json_document run(line);
      if (!run.has("/mode")) fail("the object has no \"mode\"");
      if (!first) first = run;
      const std::size_t count = first->list_size("/reponses");
      std::size_t same = 0;
      for (std::size_t i = 0; i < count; ++i) {
        const std::string pointer = fmt::format("/reponses/{}", i);
        same += run.dump(pointer) == first->dump(pointer) ? 1 : 0;
      }
      const std::string mode = *run.text("/mode");
      const std::string answers =
          fmt::format("{} of {} equal those of {}", same, count, *first->text("/mode"));
      if (count != 0 && same == 0) {
        into.found.notes.push_back(
            fmt::format("{}: {} gives other answers than the first run, so its time proves nothing",
                        path.substr(path.rfind('/') + 1), in_quotes(mode)));
      }
      const bool is_timed = run.dump("/secondes") != "\"Not-Available\"";
      add(into, loading_sheet,
          {"run " + run.dump("/run"), mode, "", is_timed ? number_text(run.number("/secondes")) : "", "",
           count == 0 ? "not compared" : answers});
    } catch (const error& problem) {
      fail("{}, line {}: {}", path, number, problem.what());
    }
  });
}

results read_contents(const std::string& path, std::string_view text, std::string quoted) {
  reading into{.quoted = std::move(quoted)};
  const std::string_view start = text.substr(std::min(text.find_first_not_of(" \t\n"), text.size()));
  const bool is_page = start.starts_with("<!DOCTYPE html>\n<!-- medusa eval");
  if (is_page || (start.starts_with('{') && text.find("\"loading_s\"") != std::string_view::npos)) {
    log_line(fmt::format("skipped {}, which is a {}", path, is_page ? "report" : "profile"));
    return {};
  }
  if (start.starts_with('{') ||
      (text.find("\n{") != std::string_view::npos && text.find("\"secondes\":") != std::string_view::npos)) {
    read_runs(path, text, into);
    return into.found;
  }
  for_each_line(text, [&](std::size_t, std::string_view line) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("# ") && colon != std::string_view::npos && colon > 2) {
      into.origins.emplace(line.substr(2, colon - 2), line.substr(colon + 2));
    }
  });
  const auto tables =
      split_tables(path, text, [](const table& found) { return reader_for(found) != nullptr; });
  if (tables.empty())
    fail("{}: no line is the header of a known table (docs/evaluation.md lists them)", path);
  if (std::ranges::all_of(tables, [](const table& each) { return each.rows.empty(); })) {
    tables.front().fail_at(tables.front().header_line, "no row follows the header");
  }
  for (const table& each : tables) reader_for(each)(each, into);
  return into.found;
}

std::vector<std::string> files_at(const std::string& path) {
  std::error_code problem;
  if (!fs::is_directory(path, problem)) return {path};
  std::vector<std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path)) {
    const std::string name = entry.path().filename();
    const std::string ending = entry.path().extension();
    const bool is_result = ending == ".csv" || ending == ".tsv" || ending == ".jsonl" ||
                           plain_name(name).starts_with("figure") || name.starts_with("Table");
    if (is_result && entry.is_regular_file() && !name.starts_with('.') && !name.starts_with("trace-"))
      files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

std::string reading::origin_of(const table& source, const table_row& row, const std::string& name) const {
  const std::optional<std::size_t> column = source.find({"origin"});
  if (column && !source.text(row, *column).empty()) return source.text(row, *column);
  return origins.contains(name) ? origins.at(name) : quoted;
}

results read_results(const std::vector<std::string>& paths) {
  results all;
  for (const std::string& path : paths) {
    for (const std::string& name : files_at(path)) {
      all.merge(read_contents(name, read_text(name), "quoted from " + name.substr(name.rfind('/') + 1)));
    }
  }
  if (all.series.empty() && all.rows.empty() && all.notes.empty())
    fail("there are no results in those files");
  return all;
}

results published_results() { return read_contents("published.csv", eval_published, ""); }

}  // namespace medusa::eval
