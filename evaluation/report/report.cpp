#include "evaluation/report/report.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "evaluation/input/readers.hpp"
#include "evaluation/json.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

std::string count_cell(std::optional<std::size_t> count) { return count ? std::to_string(*count) : ""; }

std::string percent_text(std::optional<double> part) {
  return part ? fmt::format("{:+.1f}%", *part * 100) : "-";
}

std::string summary_csv(const std::vector<ttft_series>& all) {
  std::string text;
  for (const ttft_series& each : all) {
    text += csv_line({each.name, count_cell(each.count), count_cell(each.failed),
                      each.complete ? "true" : "false", number_text(each.p50), number_text(each.p99),
                      number_text(each.throughput), each.origin});
  }
  return text.empty() ? "" : "name,count,failed,complete,ttft_p50,ttft_p99,throughput,origin\n" + text;
}

std::string cdf_csv(const std::vector<ttft_series>& all) {
  std::string text;
  std::set<std::pair<std::string, std::string>> written;
  for (const ttft_series& each : all) {
    // Two runs may have the same name and origin. Repeating the header lets a reader tell them apart.
    const bool is_repeated = !each.samples.empty() && !written.emplace(each.name, each.origin).second;
    if (!each.samples.empty() && (text.empty() || is_repeated)) text += "name,ttft,ttft_cdf,origin\n";
    for (std::size_t i = 0; i < each.samples.size(); ++i) {
      text +=
          csv_line({each.name, number_text(each.samples[i]), number_text(each.fractions[i]), each.origin});
    }
  }
  return text;
}

std::string comparison_csv(const std::vector<comparison>& rows) {
  std::string text;
  for (const comparison& row : rows) {
    text += csv_line({row.ours->name, number_text(row.ours->p50), number_text(row.reference->p50),
                      number_text(row.p50_error), number_text(row.ours->p99), number_text(row.reference->p99),
                      number_text(row.p99_error), row.ours->origin, row.reference->origin});
  }
  return text.empty()
             ? ""
             : "name,p50,reference_p50,p50_error,p99,reference_p99,p99_error,origin,reference_origin\n" +
                   text;
}

std::string sheet_csv(const sheet& kind, const std::vector<cells>& rows) {
  std::string text = header_line(kind, kind.columns.size());
  for (const cells& row : rows) text += csv_line(row);
  return text;
}

// Chooses the series for the paper's layout, and gives each a label of its own. Quoted series are included
// only if there are no others.
std::vector<std::pair<std::string, const ttft_series*>> labelled(const std::vector<ttft_series>& all) {
  const bool has_ours = std::ranges::any_of(all, [](const auto& each) { return !is_quoted(each.origin); });
  std::vector<std::pair<std::string, const ttft_series*>> chosen;
  std::map<std::string, int> uses;
  for (const ttft_series& each : all) {
    if (has_ours && is_quoted(each.origin)) continue;
    std::string label = label_of(each.name);
    if (const int use = ++uses[label]; use > 1) label += fmt::format("#{}", use);
    chosen.emplace_back(label, &each);
  }
  return chosen;
}

std::string paper_layout(const std::vector<ttft_series>& all, bool is_figure_10) {
  const auto number = [](std::optional<double> value) { return value ? fixed_text(value, 6) : "NaN"; };
  const auto chosen = labelled(all);
  if (chosen.empty()) return "";
  std::string text;
  std::size_t width = 0;
  for (const auto& [label, series] : chosen) {
    width = std::max(width, label.size());
    if (!is_figure_10 || series->samples.empty()) continue;
    text += fmt::format("{:<{}}      TTFT  TTFT-CDF\n", "", label.size());
    for (std::size_t i = 0; i < series->samples.size(); ++i) {
      text += fmt::format("{}  {:.6f}  {:.6f}\n", label, series->samples[i], series->fractions[i]);
    }
  }
  text += fmt::format("{:<{}}{}   TTFT_99  throughput\nmode\n", "", width, is_figure_10 ? "   TTFT_50" : "");
  for (const auto& [label, series] : chosen) {
    text +=
        fmt::format("{:<{}}{}  {:>8}  {:>10}\n", label, width, is_figure_10 ? "  " + number(series->p50) : "",
                    number(series->p99), number(series->throughput));
  }
  for (const auto& [label, series] : chosen)
    text += fmt::format("# {}: {}\n", label, printable(series->origin));
  return text;
}

// Origins are too long to repeat in every row of a table. A row gets the origin's first word and a number,
// and a legend under the table gives the whole text.
class origin_legend {
 public:
  std::string mark(const std::string& origin) {
    auto found = std::ranges::find(origins_, origin);
    if (found == origins_.end()) found = origins_.insert(found, origin);
    return fmt::format("{} [{}]", origin.substr(0, origin.find(' ')), found - origins_.begin() + 1);
  }

  [[nodiscard]] std::string text() const {
    std::string lines;
    for (std::size_t i = 0; i < origins_.size(); ++i)
      lines += fmt::format("[{}] {}\n", i + 1, printable(origins_[i]));
    return lines;
  }

 private:
  std::vector<std::string> origins_;
};

json_fields series_fields(const ttft_series& series) {
  return {{"name", json_string(series.name)},
          {"count", series.count ? count_cell(series.count) : "null"},
          {"complete", series.complete ? "true" : "false"},
          {"ttft_p50", json_number(series.p50)},
          {"ttft_p99", json_number(series.p99)},
          {"throughput", json_number(series.throughput)},
          {"failed", count_cell(series.failed)},
          {"origin", json_string(series.origin)}};
}

}  // namespace

std::string write_report(const results& found, const results& beside, const std::string& folder) {
  results shown = found;
  shown.merge(beside);
  const auto save = [&](const std::string& name, const std::string& text) {
    if (!text.empty()) save_file(folder + '/' + name, text);
  };
  save("ttft-summary.csv", summary_csv(found.series));
  save("ttft-cdf.csv", cdf_csv(found.series));
  save("comparison.csv", comparison_csv(compare(found.series, shown.series)));
  save("figure10.txt", paper_layout(found.series, true));
  save("figure11.txt", paper_layout(found.series, false));
  for (const auto& [kind, rows] : found.rows) {
    if (!rows.empty()) save(fmt::format("{}-table.csv", kind->name), sheet_csv(*kind, rows));
  }
  save("report.html", page_html(shown));
  return folder + "/report.html";
}

results published_beside(const results& found) {
  results beside = published_results();
  const bool has_ours =
      std::ranges::any_of(found.series, [](const auto& each) { return !is_quoted(each.origin); });
  std::erase_if(beside.series, [&](const ttft_series& shipped) {
    return !has_ours || std::ranges::any_of(found.series, [&](const ttft_series& each) {
      return each.name == shipped.name && is_quoted(each.origin) && each.p99;
    });
  });
  const auto stages = found.rows.find(&stages_sheet);
  if (stages == found.rows.end() ||
      std::ranges::any_of(stages->second, [](const cells& row) { return is_quoted(row.back()); })) {
    beside.rows.clear();
  }
  return beside;
}

std::string ttft_text(const std::vector<ttft_series>& series, const std::vector<ttft_series>& references) {
  const std::vector<comparison> compared = compare(series, references);
  std::vector<cells> rows{{"series", "requests", "failed", "p50 (s)", "p99 (s)", "req/s", "origin"}};
  if (!compared.empty())
    rows[0].insert(rows[0].end(), {"ref. p50", "error", "ref. p99", "error", "ref. origin"});
  origin_legend legend;
  for (const ttft_series& each : series) {
    cells row{each.name,
              count_cell(each.count) + (each.complete ? "" : " (cut short)"),
              count_cell(each.failed),
              fixed_text(each.p50, 4),
              fixed_text(each.p99, 3),
              fixed_text(each.throughput, 2),
              legend.mark(each.origin)};
    if (const auto found = std::ranges::find(compared, &each, &comparison::ours); found != compared.end()) {
      row.insert(row.end(), {fixed_text(found->reference->p50, 4), percent_text(found->p50_error),
                             fixed_text(found->reference->p99, 3), percent_text(found->p99_error),
                             legend.mark(found->reference->origin)});
    }
    rows.push_back(std::move(row));
  }
  std::string text = aligned_text(rows) + legend.text();
  if (compared.size() > 1) {
    const auto median = [&](auto which) {
      const std::optional<double> error = median_error(compared, which);
      return error ? fixed_text(*error * 100, 1) + '%' : "unknown";
    };
    text += fmt::format("Median error over {} rows: {} for p50, {} for p99.\n", compared.size(),
                        median(&comparison::p50_error), median(&comparison::p99_error));
  }
  return text;
}

std::string sheet_text(const sheet& kind, const std::vector<cells>& rows) {
  std::vector<cells> shown(rows.size() + 1);
  origin_legend legend;
  for (std::size_t column = 0; column < kind.columns.size(); ++column) {
    if (std::ranges::all_of(rows, [&](const cells& row) { return row[column].empty(); })) continue;
    shown[0].emplace_back(kind.columns[column].name);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      std::string cell = rows[i][column];
      const bool is_fraction = kind.columns[column].is_number && cell.find('.') != std::string::npos;
      if (is_fraction) cell = fixed_text(std::stod(cell), 4);
      shown[i + 1].push_back(column + 1 == kind.columns.size() ? legend.mark(cell)
                             : cell.empty()                    ? "-"
                                                               : cell);
    }
  }
  return fmt::format("{}\n{}{}", kind.title, aligned_text(shown), legend.text());
}

std::string series_json(const ttft_series& series) { return json_object(series_fields(series)); }

std::string ttft_json(const std::vector<ttft_series>& series, const std::vector<ttft_series>& references) {
  const std::vector<comparison> compared = compare(series, references);
  std::vector<std::string> items;
  for (const ttft_series& each : series) {
    json_fields fields = series_fields(each);
    if (const auto found = std::ranges::find(compared, &each, &comparison::ours); found != compared.end()) {
      fields.emplace_back("p50_error", json_number(found->p50_error));
      fields.emplace_back("p99_error", json_number(found->p99_error));
      fields.emplace_back("reference_origin", json_string(found->reference->origin));
    }
    items.push_back("\n  " + json_object(fields));
  }
  return json_object({{"series", json_list(items)}});
}

}  // namespace medusa::eval
