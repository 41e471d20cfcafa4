// What experiments, the simulator and the readers produce, and the report shows.
//
// Every series and row has an origin, which begins "measured on", "emulated on", "simulated from" or
// "quoted from".
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "evaluation/output.hpp"

namespace medusa::eval {

// The times to first token (TTFT), in seconds, of one model in one mode under one load.
struct ttft_series {
  std::string name;
  std::string origin;
  std::optional<std::size_t>
      count;  // of requests, failed ones included; unknown if the file has only percentiles
  std::size_t failed = 0;
  bool complete = true;  // false if the file was cut or the run interrupted
  std::optional<double> p50;
  std::optional<double> p99;
  std::optional<double> throughput;
  std::vector<double> samples;    // ascending
  std::vector<double> fractions;  // the CDF at each sample
};

// Interpolates linearly among `total` values, of which `lowest` are the first in ascending order.
// Returns nothing if the percentile falls among the other values.
[[nodiscard]] std::optional<double> percentile(const std::vector<double>& lowest, std::size_t total,
                                               double part);
// Sets the CDF and the percentiles. The rest of the `total` requests count as slower than all of these.
void set_samples(ttft_series& series, std::vector<double> samples, std::size_t total);

// "Qwen-4B_sync_qps_2", as in the paper.
[[nodiscard]] std::string series_name(std::string_view model, std::string_view mode, double rate);
// The name as one word, for the paper's layout, which separates cells with spaces and has no quoting.
[[nodiscard]] std::string label_of(std::string_view name);
// Whether the names are equal, or one is a label of the other.
[[nodiscard]] bool is_same_name(std::string_view first, std::string_view second);
struct name_parts {
  std::string model;
  std::string mode;  // empty, like the rate, if the name has another form
  std::string rate;
};
[[nodiscard]] name_parts parts_of(const std::string& name);
[[nodiscard]] bool is_quoted(std::string_view origin);

// A sheet is a kind of result table with fixed columns. It is saved as <name>-table.csv. The first `keys`
// columns identify it in a file.
struct sheet {
  struct column {
    const char* name;
    bool is_number;
    bool is_count = false;  // a number of things, such as tokens, and so usually whole
  };
  const char* name;
  const char* title;
  std::size_t keys;
  std::vector<column> columns;  // the last is the origin
};

// clang-format off
extern const sheet stages_sheet;     // model, mode, stage, seconds
extern const sheet loading_sheet;    // model, mode, loading_s, with_process_start_s, first_token_s, answers
extern const sheet offline_sheet;    // model, total_s, capture_s, analysis_s, check_s
extern const sheet graphs_sheet;     // model, graph_nodes, weights_gb, archive_bytes
extern const sheet decode_sheet;     // model, graphs, batch, prompt_tokens, output_tokens, total_ms, step_ms
extern const sheet latency_sheet;    // the columns of engine-latency.csv
extern const sheet allreduce_sheet;  // the columns of the public all-reduce files
// clang-format on
[[nodiscard]] std::vector<const sheet*> all_sheets();
// A line of CSV that names the first `count` columns.
[[nodiscard]] std::string header_line(const sheet& kind, std::size_t count);

struct results {
  std::vector<ttft_series> series;
  std::map<const sheet*, std::vector<cells>> rows;  // a missing number is an empty cell
  std::vector<std::string> notes;

  // Adds the other's results, except those that are here already. A folder holds each result in several
  // forms.
  void merge(results other);
};

// A series beside its reference: a series of the same name whose origin is nearer to a real GPU.
struct comparison {
  const ttft_series* ours;
  const ttft_series* reference;
  std::optional<double> p50_error;  // relative
  std::optional<double> p99_error;
};
[[nodiscard]] std::vector<comparison> compare(const std::vector<ttft_series>& ours,
                                              const std::vector<ttft_series>& references);
[[nodiscard]] std::optional<double> median_error(const std::vector<comparison>& rows,
                                                 std::optional<double> comparison::* which);

}  // namespace medusa::eval
