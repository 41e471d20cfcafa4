// Results as files, as text and as JSON.
#pragma once

#include <string>
#include <vector>

#include "evaluation/results.hpp"

namespace medusa::eval {

// Writes CSV, the paper's Figure 10 and 11 layouts and report.html. Returns the page's path.
// `beside` is shown in the page and compared with, and is no part of the results.
std::string write_report(const results& found, const results& beside, const std::string& folder);

// Returns those of the paper's built-in figures that are worth showing beside `found`: the kinds that `found`
// has results of its own for, without any that `found` already quotes.
[[nodiscard]] results published_beside(const results& found);

// Tables for a terminal.
[[nodiscard]] std::string ttft_text(const std::vector<ttft_series>& series,
                                    const std::vector<ttft_series>& references);
[[nodiscard]] std::string sheet_text(const sheet& kind, const std::vector<cells>& rows);

[[nodiscard]] std::string series_json(const ttft_series& series);
// {"series": [...]}, with the errors against `references` where there are any.
[[nodiscard]] std::string ttft_json(const std::vector<ttft_series>& series,
                                    const std::vector<ttft_series>& references);

[[nodiscard]] std::string page_html(const results& shown);

}  // namespace medusa::eval
