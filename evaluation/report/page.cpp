// The page is page.html with three scripts: the results as JSON, Chart.js, and page.js, which draws them.
#include <fmt/core.h>

#include <algorithm>

#include "evaluation/embedded.hpp"
#include "evaluation/json.hpp"
#include "evaluation/report/report.hpp"

namespace medusa::eval {
namespace {

// Thins a CDF to about as many points as a screen can show. The slowest requests are all kept, since the tail
// matters most.
std::string points_json(const ttft_series& series) {
  constexpr std::size_t most = 500;
  const std::size_t count = series.samples.size();
  std::vector<std::string> points;
  for (std::size_t i = 0; i < count; i += std::clamp((count - i) / 16, std::size_t{1}, count / most + 1)) {
    points.push_back(fmt::format("[{:.6g},{:.7g}]", series.samples[i], series.fractions[i]));
  }
  return json_list(points);
}

std::string all_series_json(const results& shown) {
  std::vector<std::string> items;
  for (const ttft_series& each : shown.series) {
    const name_parts parts = parts_of(each.name);
    items.push_back(json_object({{"summary", series_json(each)},
                                 {"model", json_string(parts.model)},
                                 {"mode", json_string(parts.mode)},
                                 {"rate", json_string(parts.rate)},
                                 {"points", points_json(each)}}));
  }
  return json_list(items);
}

std::string comparisons_json(const std::vector<comparison>& rows) {
  const auto percent = [](std::optional<double> part) { return part ? json_number(*part * 100) : "null"; };
  std::vector<std::string> items;
  items.reserve(rows.size());
  for (const comparison& row : rows) {
    items.push_back(json_object({{"series", json_string(row.ours->name)},
                                 {"p50 (s)", json_number(row.ours->p50)},
                                 {"reference p50", json_number(row.reference->p50)},
                                 {"p50 error (%)", percent(row.p50_error)},
                                 {"p99 (s)", json_number(row.ours->p99)},
                                 {"reference p99", json_number(row.reference->p99)},
                                 {"p99 error (%)", percent(row.p99_error)},
                                 {"origin", json_string(row.ours->origin)},
                                 {"reference origin", json_string(row.reference->origin)}}));
  }
  return json_object({{"rows", json_list(items)},
                      {"p50", percent(median_error(rows, &comparison::p50_error))},
                      {"p99", percent(median_error(rows, &comparison::p99_error))}});
}

std::string sheets_json(const results& shown) {
  json_fields sheets;
  for (const sheet* kind : all_sheets()) {
    if (!shown.rows.contains(kind) || shown.rows.at(kind).empty()) continue;
    std::vector<std::string> items;
    for (const cells& row : shown.rows.at(kind)) {
      json_fields fields;
      for (std::size_t i = 0; i < row.size(); ++i) {
        const bool is_number = kind->columns[i].is_number;
        fields.emplace_back(kind->columns[i].name, !is_number       ? json_string(row[i])
                                                   : row[i].empty() ? "null"
                                                                    : row[i]);
      }
      items.push_back(json_object(fields));
    }
    sheets.emplace_back(kind->name,
                        json_object({{"title", json_string(kind->title)}, {"rows", json_list(items)}}));
  }
  return json_object(sheets);
}

}  // namespace

std::string page_html(const results& shown) {
  std::vector<std::string> notes(shown.notes.size());
  std::ranges::transform(shown.notes, notes.begin(), json_string);
  const std::string data = json_object({{"version", json_string(MEDUSA_VERSION)},
                                        {"notes", json_list(notes)},
                                        {"series", all_series_json(shown)},
                                        {"comparison", comparisons_json(compare(shown.series, shown.series))},
                                        {"sheets", sheets_json(shown)}});
  return fmt::format(
      "{}<script id=\"results\" "
      "type=\"application/json\">{}</script>\n<script>{}\n</script>\n<script>{}</script>\n",
      static_cast<const char*>(eval_page_html), data, static_cast<const char*>(eval_chart_library),
      static_cast<const char*>(eval_page_script));
}

}  // namespace medusa::eval
