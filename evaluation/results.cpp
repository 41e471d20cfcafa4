#include "evaluation/results.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "evaluation/modes.hpp"

namespace medusa::eval {
namespace {

constexpr sheet::column text(const char* name) { return {name, false}; }
constexpr sheet::column number(const char* name) { return {name, true}; }

// The paper's layout keeps six decimals.
bool is_near(double first, double second) { return std::abs(first - second) <= 2e-6; }

bool is_same_run(const ttft_series& first, const ttft_series& second) {
  if (first.name != second.name || first.origin != second.origin) return false;
  if (!first.samples.empty() && !second.samples.empty()) {
    return std::ranges::equal(first.samples, second.samples, is_near);
  }
  return !first.p99 || !second.p99 || is_near(*first.p99, *second.p99);
}

// A CDF alone cannot tell failed requests from lost rows, nor an interrupted run from a short one.
void fill_in(ttft_series& kept, ttft_series other) {
  if (other.failed > kept.failed || (other.count && !other.complete && other.failed == kept.failed)) {
    kept.count = other.count;
    kept.failed = other.failed;
    kept.complete = other.complete;
  }
  if (!kept.count) kept.count = other.count;
  for (const auto value : {&ttft_series::p50, &ttft_series::p99, &ttft_series::throughput}) {
    if (!(kept.*value)) kept.*value = other.*value;
  }
  if (kept.samples.empty()) {
    kept.samples = std::move(other.samples);
    kept.fractions = std::move(other.fractions);
  }
}

int authority_of(std::string_view origin) {
  return is_quoted(origin) ? 2 : origin.starts_with("simulated") ? 0 : 1;
}

std::optional<double> relative_error(std::optional<double> ours, std::optional<double> reference) {
  return ours && reference && *reference > 0 ? std::optional(*ours / *reference - 1) : std::nullopt;
}

}  // namespace

const sheet stages_sheet{"stages",
                         "Start-up stages",
                         4,
                         {text("model"), text("mode"), text("stage"), number("seconds"), text("origin")}};
const sheet loading_sheet{"loading",
                          "Start-up time",
                          3,
                          {text("model"), text("mode"), number("loading_s"), number("with_process_start_s"),
                           number("first_token_s"), text("answers"), text("origin")}};
const sheet offline_sheet{"offline",
                          "Offline cost",
                          3,
                          {text("model"), number("total_s"), number("capture_s"), number("analysis_s"),
                           number("check_s"), text("origin")}};
const sheet graphs_sheet{
    "graphs",
    "Graph nodes and archive size",
    2,
    {text("model"), number("graph_nodes"), number("weights_gb"), number("archive_bytes"), text("origin")}};
const sheet decode_sheet{"decode",
                         "Decoding with and without graphs",
                         6,
                         {text("model"), text("graphs"), number("batch"), number("prompt_tokens"),
                          number("output_tokens"), number("total_ms"), number("step_ms"), text("origin")}};
const sheet latency_sheet{
    "engine-latency",
    "Engine latency",
    8,
    {number("Token_Count"), number("TTFT"), number("Latency"), number("Tokens-per-Second"),
     number("output_length"), number("input_length"), text("Library"), text("Model_Name"), text("origin")}};
const sheet allreduce_sheet{"allreduce",
                            "All-reduce latency",
                            10,
                            {text("framework"), text("version"), text("device"), text("op_name"),
                             text("kernel_source"), text("allreduce_dtype"), number("num_gpus"),
                             number("message_size"), number("latency"), text("backend"), text("origin")}};

std::vector<const sheet*> all_sheets() {
  return {&stages_sheet, &loading_sheet, &offline_sheet,  &graphs_sheet,
          &decode_sheet, &latency_sheet, &allreduce_sheet};
}

std::string header_line(const sheet& kind, std::size_t count) {
  cells names(count);
  for (std::size_t i = 0; i < count; ++i) names[i] = kind.columns[i].name;
  return csv_line(names);
}

std::optional<double> percentile(const std::vector<double>& lowest, std::size_t total, double part) {
  if (total == 0) return std::nullopt;
  const double place = part * static_cast<double>(total - 1);
  const auto below = static_cast<std::size_t>(place);
  const auto above = static_cast<std::size_t>(std::ceil(place));
  if (above >= lowest.size()) return std::nullopt;
  return std::lerp(lowest[below], lowest[above], place - std::floor(place));
}

void set_samples(ttft_series& series, std::vector<double> samples, std::size_t total) {
  std::ranges::sort(samples);
  series.p50 = percentile(samples, total, 0.5);
  series.p99 = percentile(samples, total, 0.99);
  series.fractions.resize(samples.size());
  for (std::size_t i = 0; i < samples.size(); ++i) {
    series.fractions[i] = static_cast<double>(i + 1) / static_cast<double>(total);
  }
  series.samples = std::move(samples);
}

std::string series_name(std::string_view model, std::string_view mode, double rate) {
  return fmt::format("{}_{}_qps_{:g}", model, mode, rate);
}

name_parts parts_of(const std::string& name) {
  for (const std::string_view mode : all_modes) {
    const std::string middle = fmt::format("_{}_qps_", mode);
    const std::size_t at = name.rfind(middle);
    if (at != std::string::npos)
      return {name.substr(0, at), std::string(mode), name.substr(at + middle.size())};
  }
  return {.model = name};
}

bool is_quoted(std::string_view origin) { return origin.starts_with("quoted"); }

void results::merge(results other) {
  for (ttft_series& added : other.series) {
    const auto same =
        std::ranges::find_if(series, [&](const auto& kept) { return is_same_run(kept, added); });
    if (same == series.end()) {
      series.push_back(std::move(added));
    } else {
      fill_in(*same, std::move(added));
    }
  }
  for (auto& [kind, added] : other.rows) {
    std::vector<cells>& kept = rows[kind];
    const std::set<cells> earlier(kept.begin(), kept.end());
    for (cells& row : added) {
      if (!earlier.contains(row)) kept.push_back(std::move(row));
    }
  }
  for (std::string& note : other.notes) {
    if (std::ranges::count(notes, note) == 0) notes.push_back(std::move(note));
  }
}

std::vector<comparison> compare(const std::vector<ttft_series>& ours,
                                const std::vector<ttft_series>& references) {
  std::vector<comparison> rows;
  for (const ttft_series& own : ours) {
    const auto found = std::ranges::find_if(references, [&](const ttft_series& each) {
      return each.name == own.name && each.p99 && authority_of(each.origin) > authority_of(own.origin);
    });
    if (found == references.end()) continue;
    rows.push_back({&own, &*found, relative_error(own.p50, found->p50), relative_error(own.p99, found->p99)});
  }
  return rows;
}

std::optional<double> median_error(const std::vector<comparison>& rows,
                                   std::optional<double> comparison::* which) {
  std::vector<double> sizes;
  for (const comparison& row : rows) {
    if (row.*which) sizes.push_back(std::abs(*(row.*which)));
  }
  std::ranges::sort(sizes);
  return percentile(sizes, sizes.size(), 0.5);
}

}  // namespace medusa::eval
