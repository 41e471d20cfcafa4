// The three forms of TTFT data: a CDF, a table of percentiles, and a row for each request.
#include <algorithm>
#include <cmath>

#include "evaluation/input/readers.hpp"
#include "evaluation/requests.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

const table::names name_names{"name", "series", "mode", "", "Unnamed: 0"};
constexpr std::int64_t most = 1LL << 40;

using series_key = std::pair<std::string, std::string>;  // name, origin

// Returns the value under `key`, which it adds if need be. The list keeps the order of the file.
template <typename Value>
Value& entry(std::vector<std::pair<series_key, Value>>& list, const series_key& key) {
  const auto found =
      std::find_if(list.rbegin(), list.rend(), [&](const auto& each) { return each.first == key; });
  return found != list.rend() ? found->second : list.emplace_back(key, Value()).second;
}

std::optional<double> number_in(const table& source, const table_row& row,
                                std::optional<std::size_t> column) {
  return column ? source.number_or_missing(row, *column) : std::nullopt;
}

// Whether the series holds the fastest requests of a CDF of `total` requests, with none left out. Row k of
// such a CDF has the fraction k / total. Rows with equal times may have the fraction of any of them, or their
// mean.
bool is_start_of_cdf(const ttft_series& series, double total) {
  const double slack = std::max(0.2, 1e-6 * total);
  for (std::size_t i = 0; i < series.samples.size(); ++i) {
    const auto ties = std::ranges::equal_range(series.samples, series.samples[i]);
    const double rank = series.fractions[i] * total;
    if (rank + slack < static_cast<double>(ties.begin() - series.samples.begin() + 1) ||
        rank - slack > static_cast<double>(ties.end() - series.samples.begin())) {
      return false;
    }
  }
  return true;
}

// Even if the end of the CDF is lost, the fractions tell how many requests there were. So the percentiles
// that lie before the cut can still be computed.
ttft_series series_from_cdf(const series_key& key, std::vector<std::pair<double, double>> points) {
  std::ranges::sort(points);
  ttft_series series{.name = key.first, .origin = key.second, .count = points.size(), .complete = false};
  for (const auto& [ttft, fraction] : points) {
    series.samples.push_back(ttft);
    series.fractions.push_back(fraction);
  }
  const auto count = static_cast<double>(points.size());
  for (const double total : {count, std::round(count / std::max(series.fractions.back(), 1e-9))}) {
    if (!is_start_of_cdf(series, total)) continue;
    series.complete = total == count;
    set_samples(series, series.samples, static_cast<std::size_t>(total));
    break;
  }
  return series;
}

// Notes a percentile that the file states and its own CDF contradicts. The stated one is used if the CDF
// gives none.
void check_stated(const char* what, std::optional<double> stated, std::optional<double>& recomputed,
                  const std::string& name, reading& into) {
  if (stated && recomputed && std::abs(*stated - *recomputed) > 2e-6 + 1e-4 * *stated) {
    into.found.notes.push_back(fmt::format("{}: its file states a {} of {:g} s, but its CDF gives {:g} s",
                                           name, what, *stated, *recomputed));
  }
  if (!recomputed) recomputed = stated;
}

}  // namespace

void read_cdf(const table& source, reading& into) {
  if (source.rows.empty()) return;
  const std::size_t name = source.column(name_names);
  const std::size_t ttft = source.column({"TTFT"});
  const std::size_t cdf = source.column({"TTFT-CDF"});
  std::vector<std::pair<series_key, std::vector<std::pair<double, double>>>> groups;
  for (const table_row& row : source.rows) {
    const bool is_last = &row == &source.rows.back();
    if (is_last && row.values.size() < source.header.size()) break;  // the file was cut inside this row
    const double fraction = source.number(row, cdf);
    if (fraction > 1) source.fail_at(row.line, "TTFT-CDF is above 1");
    const std::optional<double> seconds = source.number_or_missing(row, ttft);
    if (!seconds) continue;
    const std::string& label = into.name_of(source, row, name);
    auto& points = entry(groups, {label, into.origin_of(source, row, label)});
    const bool is_cut_number =
        is_last && !points.empty() && fraction < points.back().second && *seconds > points.back().first;
    if (!is_cut_number) points.emplace_back(*seconds, fraction);
  }
  for (auto& [key, points] : groups) into.found.series.push_back(series_from_cdf(key, std::move(points)));
}

void read_summary(const table& source, reading& into) {
  if (source.rows.empty()) return;
  const std::size_t name = source.column(name_names);
  const auto count = source.find({"count"});
  const auto failed = source.find({"failed"});
  const auto complete = source.find({"complete"});
  const std::size_t earlier = into.found.series.size();
  for (const table_row& row : source.rows) {
    const std::string& label = into.name_of(source, row, name);
    ttft_series stated{.name = label,
                       .origin = into.origin_of(source, row, label),
                       .complete = !complete || source.yes_or_no(row, *complete).value_or(true),
                       .p50 = number_in(source, row, source.find({"TTFT_50", "ttft_p50"})),
                       .p99 = number_in(source, row, source.find({"TTFT_99", "ttft_p99"})),
                       .throughput = number_in(source, row, source.find({"throughput"}))};
    if (count && source.count_or_missing(row, *count))
      stated.count = source.whole_number(row, *count, 0, most);
    if (failed && source.count_or_missing(row, *failed))
      stated.failed = source.whole_number(row, *failed, 0, most);

    std::vector<ttft_series>& all = into.found.series;
    const auto end = all.begin() + static_cast<std::ptrdiff_t>(earlier);
    const auto same = std::find_if(all.begin(), end, [&](const ttft_series& each) {
      return each.name == stated.name && each.origin == stated.origin;
    });
    if (same == end) {
      all.push_back(std::move(stated));
      continue;
    }
    check_stated("p50", stated.p50, same->p50, label, into);
    check_stated("p99", stated.p99, same->p99, label, into);
    same->throughput = stated.throughput;
  }
}

void read_requests(const table& source, reading& into) {
  const std::size_t name = source.column({"series"});
  const std::size_t repeat = source.column({"repeat"});
  const std::size_t status = source.column({"status"});
  const std::size_t ttft = source.column({"ttft_s"});
  const std::size_t seconds = source.column({"run_s"});
  std::vector<std::pair<series_key, std::vector<ttft_run>>> groups;
  for (const table_row& row : source.rows) {
    std::vector<ttft_run>& runs =
        entry(groups, {into.name_of(source, row, name), into.origin_of(source, row)});
    const auto number = static_cast<std::size_t>(source.whole_number(row, repeat, 1, 10000));
    runs.resize(std::max(runs.size(), number));
    request_outcome outcome{.status = plain_name(source.text(row, status))};
    if (outcome.status != ok_status && outcome.status != failed_status &&
        outcome.status != interrupted_status) {
      source.fail_at(row.line, fmt::format("status is {}, and must be ok, failed or interrupted",
                                           in_quotes(source.text(row, status))));
    }
    outcome.ttft =
        outcome.status == ok_status ? source.number(row, ttft) : source.number_or_missing(row, ttft);
    runs[number - 1].seconds = source.number(row, seconds);
    runs[number - 1].requests.push_back(std::move(outcome));
  }
  for (const auto& [key, runs] : groups)
    into.found.series.push_back(pooled_series(key.first, key.second, runs));
}

}  // namespace medusa::eval
