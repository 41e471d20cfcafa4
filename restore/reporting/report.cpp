#include "restore/reporting/report.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "restore/reporting/destination.hpp"
#include "restore/reporting/wording.hpp"
#include "serialization/evidence_json.hpp"
#include "support/streams.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

using json = nlohmann::json;

constexpr int report_format = 1;
constexpr std::string_view report_beginning = "{\n  \"format\": 1,\n  \"ranks\": [";

json to_json(const start_report& report) {
  json stages = json::array();
  for (const stage_report& stage : report.stages) {
    stages.push_back({{"name", stage.name},
                      {"outcome", code_of(stage.result)},
                      {"reason", stage.why ? json(code_of(*stage.why)) : json()},
                      {"message", stage.message},
                      {"remedy", stage.why ? json(remedy_for(*stage.why)) : json()},
                      {"graphs", stage.graphs},
                      {"restore_seconds", static_cast<double>(stage.microseconds) / 1e6},
                      {"seconds", static_cast<double>(stage.total_microseconds) / 1e6}});
  }
  json declined;
  if (report.declined)
    declined = {{"reason", report.declined->reason}, {"message", report.declined->message}};
  return {{"rank", report.rank},
          {"world_size", report.world_size},
          {"pid", getpid()},
          {"archive", report.archive},
          {"gpu", report.machine.gpu},
          {"driver", report.machine.driver},
          {"stages", std::move(stages)},
          {"declined", std::move(declined)},
          {"evidence", report.index != nullptr ? evidence_json<json>(*report.index) : json()}};
}

using ranks_by_number = std::map<std::uint32_t, json>;

std::string text_of(ranks_by_number ranks, const start_report& own) {
  ranks[own.rank] = to_json(own);
  json whole{{"format", report_format}, {"ranks", json::array()}};
  for (auto& [rank, one] : ranks) whole["ranks"].push_back(std::move(one));
  return whole.dump(2, ' ', false, json::error_handler_t::replace) + '\n';
}

// What reports of every format have in common.
bool has_shape_of_report(const json& whole) {
  if (whole.size() != 2 || !whole.contains("format") || !whole.contains("ranks")) return false;
  const json& ranks = whole.at("ranks");
  return whole.at("format").is_number_integer() && ranks.is_array() &&
         std::all_of(ranks.begin(), ranks.end(), [](const json& one) { return one.is_object(); });
}

// Returns the entries of the report in the file, if it is from a job of this size. Throws if the file holds
// anything but a report.
ranks_by_number read_earlier_ranks(const file& target, std::uint32_t world_size) {
  const std::string contents = target.read_to_end();
  ranks_by_number ranks;
  if (contents.empty()) return ranks;
  try {
    const json earlier = json::parse(contents);
    if (!has_shape_of_report(earlier)) refuse_to_replace(target, "a report");
    for (const json& one : earlier.at("ranks")) {
      if (earlier.at("format") == report_format && one.at("world_size") == world_size)
        ranks[one.at("rank")] = one;
    }
  } catch (const json::parse_error& failure) {
    // A full disk can leave the beginning of a report, which may be replaced too.
    const bool is_cut_short = failure.byte > contents.size() && contents.starts_with(report_beginning);
    if (!is_cut_short) refuse_to_replace(target, "a report");
  } catch (const json::exception&) {
    ranks.clear();
  }
  return ranks;
}

// Another rank holds the lock for a moment. Whoever holds it for longer must not stop the start.
void lock_whole(const file& target) {
  for (int tries = 0; flock(target.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; ++tries) {
    if (tries == 5000) fail("{} stays locked by another process", target.path());
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void update_file(const file& target, const start_report& report) {
  // This first look needs no lock, and spares reading a large file such as an archive.
  if (!report_beginning.starts_with(first_bytes(target, 1))) refuse_to_replace(target, "a report");
  lock_whole(target);
  std::string text = text_of(read_earlier_ranks(target, report.world_size), report);
  // Spaces cover the rest of a longer report, so the file is valid JSON even if the process ends before the
  // truncation.
  const std::size_t length = text.size();
  text.resize(std::max<std::size_t>(length, target.size()), ' ');
  lseek(target.number(), 0, SEEK_SET);
  target.write(text);
  if (ftruncate(target.number(), static_cast<off_t>(length)) != 0)
    fail_with_errno("cannot write " + target.path());
}

void append_to_stream(int descriptor, const std::string& path, const start_report& report) {
  if (!write_to_stream(descriptor, text_of({}, report))) fail_with_errno("cannot write " + path);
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

std::string tally_of(const start_report& report, const std::optional<miss>& coming) {
  json tally{{"reason", nullptr}, {"message", nullptr}};
  for (const outcome result : {outcome::restored, outcome::always_runs, outcome::miss})
    tally["stages"][code_of(result)] = std::ranges::count(report.stages, result, &stage_report::result);
  const auto first = std::ranges::find(report.stages, outcome::miss, &stage_report::result);
  if (first != report.stages.end() && first->why) {
    tally.update({{"reason", code_of(*first->why)}, {"message", first->message}});
  } else if (coming) {
    tally.update({{"reason", code_of(coming->why())}, {"message", coming->message()}});
  }
  return tally.dump(-1, ' ', false, json::error_handler_t::replace);
}

void write_report(const std::string& path, const start_report& report) {
  if (const std::optional<int> number = standard_descriptor_at(path)) {
    if (!is_standard_stream(*number)) fail("{} leads to a file that the program has opened", path);
    // The program's own descriptor is used, so that its later output follows the report.
    return append_to_stream(*number, path, report);
  }
  struct stat status{};
  if (stat(path.c_str(), &status) == 0 && (S_ISFIFO(status.st_mode) || S_ISCHR(status.st_mode)))
    return append_to_stream(file(path, O_RDWR | O_NONBLOCK | O_NOCTTY).number(), path, report);
  update_file(open_destination(path), report);
}

}  // namespace medusa
