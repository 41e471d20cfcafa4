#include "evaluation/input/readers.hpp"

#include <algorithm>
#include <filesystem>

#include "evaluation/embedded.hpp"
#include "evaluation/json.hpp"
#include "evaluation/modes.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

namespace fs = std::filesystem;

// Returns the origin of a row whose table has no column for it. We write allreduce.csv and engine-latency.csv
// in other people's layouts, and state the origin in the device or Library cell. It is removed from the
// latter.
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

// Returns a cell as we write it ourselves, so that the same row compares equal however it was spelled.
std::string normal_cell(const sheet::column& wanted, const table& source, const table_row& row,
                        std::size_t column) {
  if (wanted.is_count) return number_text(source.count_or_missing(row, column));
  if (wanted.is_number) return number_text(source.number_or_missing(row, column));
  const std::string& text = source.text(row, column);
  if (wanted.name == std::string_view("graphs")) {
    const std::optional<bool> graphs = source.yes_or_no(row, column);
    return !graphs ? "" : *graphs ? "yes" : "no";
  }
  if (wanted.name == std::string_view("mode")) {
    for (const std::string_view mode : all_modes) {
      if (plain_name(text) == plain_name(mode)) return std::string(mode);
    }
  }
  return text;
}

// A line with no number is a row only if it says what was not measured. Otherwise it is a note or a row of
// units.
void require_number_or_names(const sheet& kind, const table& source, const table_row& row,
                             const cells& values) {
  const char* lacking = nullptr;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const sheet::column& column = kind.columns[i];
    if (!values[i].empty() && (column.is_number || i + 1 == values.size())) return;
    if (i < kind.keys && !column.is_number && is_missing(values[i])) lacking = column.name;
  }
  if (lacking != nullptr) source.fail_at(row.line, fmt::format("the row has no number and no {}", lacking));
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
      if (places[i]) values[i] = normal_cell(kind.columns[i], source, row, *places[i]);
    }
    require_number_or_names(kind, source, row, values);
    if (values.back().empty()) values.back() = origin_in_columns(kind, values, into.quoted);
    into.found.rows[&kind].push_back(std::move(values));
  }
}

using table_reader = std::function<void(const table&, reading&)>;

// Recognises a table by its header. Returns null if the header is not a known one.
table_reader reader_for(const table& source) {
  const auto has = [&](table::names all) {
    return std::ranges::all_of(all, [&](std::string_view name) { return source.find({name}).has_value(); });
  };
  if (has({"TTFT", "TTFT-CDF"})) return read_cdf;
  // comparison.csv is skipped, because every report computes the comparison again.
  if (has({"p99_error", "reference_origin"})) return [](const table&, reading&) {};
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
  if (is_decode_header(source)) return read_decode;
  for (const sheet* kind : all_sheets()) {
    const auto known =
        std::count_if(kind->columns.begin(), kind->columns.begin() + static_cast<std::ptrdiff_t>(kind->keys),
                      [&](const sheet::column& each) { return has({each.name}); });
    // A wide header that lacks a column or two is still this kind, and the error then names the column.
    if (static_cast<std::size_t>(known) >= std::min<std::size_t>(kind->keys, 6)) {
      return [kind](const table& found, reading& into) { read_sheet(*kind, found, into); };
    }
  }
  if (is_nodes_header(source)) return read_nodes;
  return nullptr;
}

void for_each_line(std::string_view text, const std::function<void(std::size_t, std::string_view)>& take) {
  for (std::size_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    take(number, line);
  }
}

// The run's number, whether the file has it as 2, 2.0 or "2".
std::string run_number(const json_document& run) {
  return run.is_text("/run") ? *run.text("/run") : number_text(run.number("/run"));
}

// Returns nothing if the run says that it was not timed.
std::optional<double> seconds_of(const json_document& run) {
  if (run.is_text("/secondes") && is_missing(*run.text("/secondes"))) return std::nullopt;
  const std::optional<double> seconds = run.number("/secondes");
  if (seconds.value_or(0) < 0) fail("/secondes is negative");
  return seconds;
}

// Reads a public log of start-ups, which has a line of JSON for each, with French keys. A time means little
// unless the answers are right, so each run's answers are compared with the first run's.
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
      const std::string mode(trimmed(*run.text("/mode")));
      const std::string answers =
          fmt::format("{} of {} equal those of {}", same, count, trimmed(*first->text("/mode")));
      if (count != 0 && same == 0) {
        into.found.notes.push_back(
            fmt::format("{}: {} gives other answers than the first run, so its time proves nothing",
                        path.substr(path.rfind('/') + 1), in_quotes(mode)));
      }
      into.add(loading_sheet, {std::string(trimmed("run " + run_number(run))), mode, "",
                               number_text(seconds_of(run)), "", count == 0 ? "not compared" : answers});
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
  if (start.starts_with('[') && text.find("\"secondes\"") != std::string_view::npos)
    fail("{} is one JSON array, and must have one object on each line, as `jq -c '.[]'` writes them", path);
  if (start.starts_with('{') ||
      (text.find("\n{") != std::string_view::npos && text.find("\"secondes\":") != std::string_view::npos)) {
    read_runs(path, text, into);
    return into.found;
  }
  // figure10.txt and figure11.txt give the origin of each series in a line "# NAME: ORIGIN".
  for_each_line(text, [&](std::size_t, std::string_view line) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("# ") && colon != std::string_view::npos && colon > 2) {
      into.origins.emplace(line.substr(2, colon - 2), trimmed(line.substr(colon + 2)));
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
    const std::string ending = plain_name(entry.path().extension().string());
    const bool is_picture = ending == "png" || ending == "pdf" || ending == "svg" || ending == "jpg";
    const bool is_figure = plain_name(name).starts_with("figure") || name.starts_with("Table");
    const bool is_result =
        ending == "csv" || ending == "tsv" || ending == "jsonl" || (is_figure && !is_picture);
    // Editors and spreadsheets keep their locks in files whose names begin with "." or "~$".
    if (is_result && entry.is_regular_file() && !name.starts_with('.') && !name.starts_with("~$") &&
        !name.starts_with("trace-"))
      files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

void reading::add(const sheet& kind, cells row) {
  row.push_back(quoted);
  found.rows[&kind].push_back(std::move(row));
}

const std::string& reading::name_of(const table& source, const table_row& row, std::size_t column) const {
  const std::string& name = source.text(row, column);
  // A spreadsheet saves all but the first of several merged cells as empty.
  if (name.empty()) source.fail_at(row.line, "the row has no name. Repeat the name on every row");
  // pandas numbers the rows in the same column, with no heading, that would hold their names.
  const bool has_heading = !source.header[column].empty() && !source.header[column].starts_with("Unnamed");
  if (!has_heading && looks_like_number(name) && !origins.contains(name))
    source.fail_at(row.line, "the row has a number in place of a name. Add a column of names");
  return name;
}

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
