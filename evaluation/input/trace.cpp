#include "evaluation/input/trace.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <random>

#include "evaluation/input/table.hpp"
#include "support/error.hpp"

namespace medusa::eval {
namespace {

constexpr std::size_t most_requests = 20'000'000;
constexpr double longest_trace = 1e7;  // seconds

const table::names arrival_names{"arrival_s", "arrival", "arrival_seconds", "arrival_time", "timestamp_s"};
const table::names prompt_names{"prompt_tokens", "input_tokens", "input_length", "prompt_length"};
const table::names output_names{"output_tokens", "completion_tokens", "output_length", "max_tokens"};

// Every fifth percentile of the 605 ShareGPT requests that the paper's artifact sends at 10 a second.
using quantiles = std::array<int, 21>;
constexpr quantiles prompt_lengths{1,  7,  9,  11, 13,  15,  17,  20,  24,  28,  32,
                                   42, 52, 69, 90, 125, 205, 329, 542, 892, 1627};
constexpr quantiles output_lengths{2,   32,  66,  95,  114, 146, 175, 209, 235, 258, 285,
                                   319, 357, 390, 426, 474, 551, 640, 751, 909, 1647};
constexpr int context_tokens = 2048;

// The distributions of <random> differ between C++ libraries, and a seed must give the same trace everywhere.
double uniform(std::mt19937_64& random) { return std::ldexp(static_cast<double>(random() >> 11), -53); }

int draw_length(const quantiles& lengths, std::mt19937_64& random) {
  const double place = uniform(random) * static_cast<double>(lengths.size() - 1);
  const auto below = static_cast<std::size_t>(place);
  const double ratio = static_cast<double>(lengths[below + 1]) / lengths[below];
  return static_cast<int>(std::lround(lengths[below] * std::pow(ratio, place - std::floor(place))));
}

// The rate that names a trace's series. A file called qps2.csv was generated at 2 requests a second, even if
// its random arrivals come to a little more or less.
double rate_of(std::string name, const std::vector<request>& requests) {
  for (char& each : name) each = static_cast<char>(std::tolower(static_cast<unsigned char>(each)));
  double rate = 0;
  if (const std::size_t at = name.find("qps"); at != std::string::npos) {
    const std::size_t digits = std::min(name.find_first_not_of("_-", at + 3), name.size());
    std::from_chars(name.data() + digits, name.data() + name.size(), rate);
  }
  if (rate > 0 && std::isfinite(rate)) return rate;
  rate = static_cast<double>(requests.size()) / std::max(requests.back().arrival, 1.0);
  return rate >= 1 ? std::round(rate) : std::ceil(rate * 100) / 100;
}

// Requests that arrive together keep the file's order.
void sort_by_arrival(std::vector<request>& requests) {
  std::multimap<double, request> sorted;
  for (const request& each : requests) sorted.emplace(each.arrival, each);
  std::ranges::transform(sorted, requests.begin(), [](const auto& entry) { return entry.second; });
}

bool is_trace_header(const table& found) {
  const int known = found.find(arrival_names).has_value() + found.find(prompt_names).has_value() +
                    found.find(output_names).has_value();
  return known >= 2;
}

}  // namespace

trace read_trace(const std::string& path) {
  const std::vector<table> tables = split_tables(path, read_text(path), is_trace_header);
  if (tables.empty()) fail("{}: no line is the header arrival_s,prompt_tokens,output_tokens", path);
  std::vector<request> requests;
  for (const table& part : tables) {
    const std::size_t arrival = part.column(arrival_names);
    const std::size_t prompt = part.column(prompt_names);
    const std::size_t output = part.column(output_names);
    for (const table_row& row : part.rows) {
      requests.push_back({part.number(row, arrival),
                          static_cast<int>(part.whole_number(row, prompt, 1, most_tokens)),
                          static_cast<int>(part.whole_number(row, output, 1, most_tokens))});
    }
  }
  if (requests.empty()) tables.front().fail_at(tables.front().header_line, "no request follows the header");
  if (!std::ranges::is_sorted(requests, {}, &request::arrival)) sort_by_arrival(requests);
  // A trace that begins after an hour holds clock times, such as Unix times, so it is moved to begin at 0.
  if (const double first = requests.front().arrival; first >= 3600) {
    for (request& each : requests) each.arrival -= first;
  }
  if (requests.back().arrival > longest_trace) {
    fail("{}: the arrivals span {:g} seconds, and the limit is {:g}", path, requests.back().arrival,
         longest_trace);
  }
  const std::string name = path.substr(path.rfind('/') + 1);
  const double rate = rate_of(name, requests);
  return {std::move(requests), rate, "trace " + name};
}

trace generate_trace(const load_settings& load) {
  const double count = load.requests != 0 ? static_cast<double>(load.requests) : load.rate * load.seconds;
  if (count > most_requests || count / load.rate > longest_trace) {
    fail("that load has {:.0f} requests in {:g} seconds, and the limits are {} and {:g}", count,
         count / load.rate, most_requests, longest_trace);
  }
  std::mt19937_64 random(load.seed);
  trace made{.rate = load.rate, .source = fmt::format("a generated trace with seed {}", load.seed)};
  for (double time = 0; load.requests != 0 ? made.requests.size() < load.requests : time < load.seconds;) {
    request next{.arrival = std::round(time * 1e6) / 1e6};
    do {
      next.prompt_tokens = draw_length(prompt_lengths, random);
      next.output_tokens = draw_length(output_lengths, random);
    } while (next.prompt_tokens + next.output_tokens >= context_tokens);
    made.requests.push_back(next);
    time -= std::log1p(-uniform(random)) / load.rate;
  }
  return made;
}

std::string trace_csv(const trace& load) {
  std::string text = "arrival_s,prompt_tokens,output_tokens\n";
  for (const request& each : load.requests) {
    text += fmt::format("{},{},{}\n", each.arrival, each.prompt_tokens, each.output_tokens);
  }
  return text;
}

}  // namespace medusa::eval
