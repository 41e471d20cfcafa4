#include "evaluation/results.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "evaluation/modes.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

constexpr sheet::column text(const char* name) { return {name, false}; }
constexpr sheet::column number(const char* name) { return {name, true}; }
constexpr sheet::column count(const char* name) { return {name, true, true}; }

// The paper's layout rounds times to six decimals.
bool is_near(double first, double second) { return std::abs(first - second) <= 2e-6; }

// Whether the paper's layout could have written `name` as `label`. It numbers repeated labels with "#2",
// "#3".
bool is_label_of(std::string_view label, std::string_view name) {
  // A name loses its leading spaces in CSV, while its label keeps them as underscores.
  const auto stem = [](std::string_view text) {
    std::string word = label_of(text);
    return word.erase(0, word.find_first_not_of('_'));
  };
  if (stem(label) == stem(name)) return true;
  const std::size_t last = label.find_last_not_of("0123456789");
  return last != std::string_view::npos && last + 1 < label.size() && label[last] == '#' &&
         stem(label.substr(0, last)) == stem(name);
}

// Whether the two are one run, read from different files. The paper's layout escapes control characters.
bool is_same_run(const ttft_series& first, const ttft_series& second) {
  if (!is_same_name(first.name, second.name) || printable(first.origin) != printable(second.origin))
    return false;
  if (!first.samples.empty() && !second.samples.empty()) {
    return std::ranges::equal(first.samples, second.samples, is_near);
  }
  return !first.p99 || !second.p99 || is_near(*first.p99, *second.p99);
}

// Adds what another form of the same run knows. A CDF alone cannot tell failed requests from lost rows, nor
// an interrupted run from a short one, and the paper's layout has only a label for the name.
void fill_in(ttft_series& kept, ttft_series other) {
  if (kept.name == label_of(kept.name) && is_label_of(kept.name, other.name)) kept.name = other.name;
  if (kept.origin == printable(kept.origin)) kept.origin = other.origin;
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

// Ranks origins by how near they are to a real GPU: simulated, then our own runs, then quoted.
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
    {text("model"), count("graph_nodes"), number("weights_gb"), count("archive_bytes"), text("origin")}};
const sheet decode_sheet{"decode",
                         "Decoding with and without graphs",
                         6,
                         {text("model"), text("graphs"), count("batch"), count("prompt_tokens"),
                          count("output_tokens"), number("total_ms"), number("step_ms"), text("origin")}};
const sheet latency_sheet{
    "engine-latency",
    "Engine latency",
    8,
    {count("Token_Count"), number("TTFT"), number("Latency"), number("Tokens-per-Second"),
     count("output_length"), count("input_length"), text("Library"), text("Model_Name"), text("origin")}};
const sheet allreduce_sheet{"allreduce",
                            "All-reduce latency",
                            10,
                            {text("framework"), text("version"), text("device"), text("op_name"),
                             text("kernel_source"), text("allreduce_dtype"), count("num_gpus"),
                             count("message_size"), number("latency"), text("backend"), text("origin")}};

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

std::string label_of(std::string_view name) {
  std::string label = printable(name);
  std::ranges::replace(label, ' ', '_');
  for (const std::string_view space : {"\u00a0", "\u202f"}) {
    for (std::size_t at = 0; (at = label.find(space, at)) != std::string::npos;)
      label.replace(at, space.size(), "_");
  }
  if (label.empty() || label.starts_with('#') || looks_like_formula(label)) label.insert(0, "_");
  return label;
}

bool is_same_name(std::string_view first, std::string_view second) {
  return first == second || is_label_of(first, second) || is_label_of(second, first);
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
      return each.p99 && authority_of(each.origin) > authority_of(own.origin) &&
             is_same_name(each.name, own.name);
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
