#include "restore/reporting/report.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "serialization/evidence_json.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

using json = nlohmann::json;

constexpr int report_format = 1;

json to_json(const start_report& report) {
  json stages = json::array();
  for (const stage_report& stage : report.stages) {
    stages.push_back({{"name", stage.name},
                      {"outcome", code_of(stage.result)},
                      {"reason", stage.why ? json(code_of(*stage.why)) : json()},
                      {"message", stage.message},
                      {"graphs", stage.graphs},
                      {"restore_seconds", static_cast<double>(stage.microseconds) / 1e6},
                      {"seconds", static_cast<double>(stage.total_microseconds) / 1e6}});
  }
  return {{"rank", report.rank},
          {"world_size", report.world_size},
          {"pid", getpid()},
          {"archive", report.archive},
          {"gpu", report.machine.gpu},
          {"driver", report.machine.driver},
          {"stages", std::move(stages)},
          {"evidence", report.index != nullptr ? evidence_json<json>(*report.index) : json()}};
}

// The ranks that the file holds already, if it is a report of a job of this size.
std::map<std::uint32_t, json> other_ranks(const std::string& contents, std::uint32_t world_size) {
  std::map<std::uint32_t, json> ranks;
  try {
    const json earlier = json::parse(contents);
    for (const json& one : earlier.at("ranks")) {
      if (earlier.at("format") == report_format && one.at("world_size") == world_size)
        ranks[one.at("rank")] = one;
    }
  } catch (const json::exception&) {
    ranks.clear();
  }
  return ranks;
}

}  // namespace

const char* code_of(outcome result) {
  return result == outcome::restored ? "restored" : result == outcome::always_runs ? "always_runs" : "miss";
}

std::string summary_of(const start_report& report) {
  const auto count = [&](outcome result) {
    return std::ranges::count(report.stages, result, &stage_report::result);
  };
  std::uint64_t graphs = 0;
  std::uint64_t microseconds = 0;
  for (const stage_report& stage : report.stages) {
    graphs += stage.graphs;
    microseconds += stage.microseconds;
  }
  std::string line = report.world_size > 1 ? fmt::format("rank {} ", report.rank) : "";
  line +=
      fmt::format("restored {} of {}", count(outcome::restored), count_text(report.stages.size(), "stage"));
  if (count(outcome::restored) != 0) {
    line += fmt::format(", with {}, in {:.1f} ms on {}", count_text(graphs, "graph"),
                        static_cast<double>(microseconds) / 1e3, report.machine.gpu);
  }
  if (const auto always = count(outcome::always_runs))
    line += fmt::format("; {} always run{}", always, always == 1 ? "s" : "");
  if (const auto misses = count(outcome::miss)) line += fmt::format("; {} ran normally after a miss", misses);
  if (count(outcome::restored) != 0 && !report.is_checking && report.index != nullptr)
    line += "; " + evidence_clause(*report.index);
  return line;
}

void write_report(const std::string& path, const start_report& report) {
  const file target(path, O_RDWR | O_CREAT | O_APPEND);
  struct stat status{};
  const bool is_regular = fstat(target.number(), &status) == 0 && S_ISREG(status.st_mode);
  std::map<std::uint32_t, json> ranks;
  if (is_regular) {
    while (flock(target.number(), LOCK_EX) != 0 && errno == EINTR) {
    }
    ranks = other_ranks(target.read_to_end(), report.world_size);
  }
  ranks[report.rank] = to_json(report);

  json whole{{"format", report_format}, {"ranks", json::array()}};
  for (auto& [rank, one] : ranks) whole["ranks"].push_back(std::move(one));
  const std::string text = whole.dump(2, ' ', false, json::error_handler_t::replace) + '\n';
  if (is_regular && ftruncate(target.number(), 0) != 0) fail_with_errno("cannot write " + path);
  target.write(text);
}

}  // namespace medusa
