#include "cli/self_test/trial.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>

#include "cli/self_test/child.hpp"
#include "self_test/protocol.hpp"
#include "support/error.hpp"
#include "support/file.hpp"

namespace medusa::cli {
namespace {

namespace protocol = self_test::protocol;
using words = std::vector<std::string>;

words last_lines(const words& lines, std::size_t most) {
  return {lines.end() - static_cast<std::ptrdiff_t>(std::min(most, lines.size())), lines.end()};
}

// Returns the text of the first such message, or null.
const std::string* said(const child_output& start, std::string_view word, std::string_view check) {
  const auto found = std::ranges::find_if(
      start.messages, [&](const test_message& one) { return one.word == word && one.check == check; });
  return found == start.messages.end() ? nullptr : &found->text;
}

// Returns what is wrong with the check's stage in a report of `medusa run`, or nothing.
std::string fault_in_report(const std::string& path, const test_case& check) {
  const std::string stage_name = check.group == protocol::unstaged ? "graph 1" : check.name;
  const std::string expected = check.name == protocol::unsaveable_check ? "always_runs" : "restored";
  std::size_t found = 0;
  try {
    const nlohmann::json report = nlohmann::json::parse(read_whole_file(path));
    for (const nlohmann::json& rank : report.at("ranks")) {
      for (const nlohmann::json& stage : rank.at("stages")) {
        if (stage.at("name") != stage_name) continue;
        ++found;
        const std::string outcome = stage.at("outcome");
        if (outcome == expected) continue;
        if (outcome == "restored") return "its stage was restored, although it cannot be saved";
        const std::string message = stage.at("message");
        if (outcome == "always_runs") return "capture did not save its stage: " + message;
        return fmt::format("it was not restored ({}): {}", stage.at("reason").get<std::string>(), message);
      }
    }
  } catch (const std::exception&) {
    return "`medusa run` wrote no readable report";
  }
  return found == (check.group == protocol::ranks ? 2 : 1) ? ""
                                                           : "the report of `medusa run` lacks its stage";
}

struct trial_result {
  test_results results;         // one for each check. A check that was not reached counts as failed.
  std::string suspect;          // the check that was under way when a start failed, if any
  bool reached_a_check = true;  // false if the program fails before any check, even without Medusa
};

// One try at some checks, all in the same processes.
class trial {
 public:
  trial(const std::vector<test_case>& checks, const trial_settings& settings)
      : open_(checks), settings_(settings) {}

  trial_result run() {
    const bool is_contract = open_.front().group == protocol::contract;
    const child_output normal = start({});
    result_.reached_a_check = std::ranges::any_of(
        open_, [&](const test_case& one) { return said(normal, protocol::began, one.name) != nullptr; });
    settle([&](const test_case& one) -> std::optional<test_result> {
      for (const std::string& name : {one.name, std::string()}) {
        if (const std::string* reason = said(normal, protocol::skipped, name))
          return test_result{one, test_outcome::skipped, *reason};
      }
      const std::string* note = said(normal, protocol::passed, one.name);
      if (!is_contract || note == nullptr) return std::nullopt;
      // A crash at exit is laid to the last check.
      if (!normal.problem.empty() && normal.messages.back().check == one.name) return std::nullopt;
      return test_result{one, test_outcome::passed, *note};
    });
    fail_all_unless_finished(normal, is_contract ? "the check" : "the start without Medusa");
    if (!open_.empty()) capture_and_restore(normal);
    return std::move(result_);
  }

 private:
  child_output start(words command) const {
    command.insert(command.end(), {settings_.program, open_.front().group});
    for (const test_case& one : open_) command.push_back(one.name);
    return run_child(command, settings_.folder, settings_.patience);
  }

  // Closes each open check for which `decide` returns a result.
  template <typename Decide>
  void settle(const Decide& decide) {
    std::erase_if(open_, [&](const test_case& one) {
      const std::optional<test_result> decided = decide(one);
      if (decided) result_.results.push_back(*decided);
      return decided.has_value();
    });
  }

  static test_result failure(const test_case& check, std::string detail, const child_output& start) {
    return {check, test_outcome::failed, std::move(detail), last_lines(start.log, 20),
            last_lines(start.other, 5)};
  }

  void fail_all_unless_finished(const child_output& start, std::string_view subject) {
    const auto has_passed = [&](const test_case& one) {
      return said(start, protocol::passed, one.name) != nullptr;
    };
    if (start.problem.empty() && std::ranges::all_of(open_, has_passed)) return;
    std::string detail = fmt::format("{} {}", subject, start.problem.empty() ? "ended early" : start.problem);
    if (!start.log.empty()) detail += ": " + start.log.back();
    for (const test_message& message : start.messages) {
      if (message.word == protocol::began) result_.suspect = message.check;
      if (message.word != protocol::failed) continue;
      result_.suspect = message.check;
      detail = fmt::format("{} failed: {}", subject, message.text);
      break;
    }
    settle([&](const test_case& one) { return std::optional(failure(one, detail, start)); });
  }

  void capture_and_restore(const child_output& normal) {
    const std::string archive = settings_.folder + "/archive";
    const std::string report = settings_.folder + "/report";
    const std::string timeline = settings_.folder + "/timeline";
    for (const std::string& path : {archive, report, timeline}) std::filesystem::remove(path);

    child_output captured = start({settings_.medusa, "capture", "-o", archive, "--"});
    fail_all_unless_finished(captured, "`medusa capture`");
    if (open_.empty()) return;
    child_output restored =
        start({settings_.medusa, "run", archive, "--report", report, "--timeline", timeline, "--"});
    fail_all_unless_finished(restored, "the restored start");

    restored.log.insert(restored.log.begin(), captured.log.begin(), captured.log.end());
    settle([&](const test_case& one) {
      std::string fault = fault_in_report(report, one);
      if (*said(restored, protocol::passed, one.name) != *said(normal, protocol::passed, one.name))
        fault = "its graphs compute another result under `medusa run` than without Medusa";
      return std::optional(fault.empty() ? test_result{one} : failure(one, fault, restored));
    });
  }

  std::vector<test_case> open_;  // the checks that have no result yet
  const trial_settings& settings_;
  trial_result result_;
};

bool has_failed(const test_result& one) { return one.outcome == test_outcome::failed; }

}  // namespace

test_results judge(const std::vector<test_case>& checks, const trial_settings& settings) {
  trial_result together = trial(checks, settings).run();
  if (checks.size() == 1 || !together.reached_a_check) return std::move(together.results);

  // One check can bring down the others in its process. If it is known which, those others are tried together
  // again. Otherwise each check that failed is tried alone.
  const auto is_suspect = [&](const test_result& one) { return one.check.name == together.suspect; };
  const bool has_suspect = std::ranges::any_of(
      together.results, [&](const test_result& one) { return has_failed(one) && is_suspect(one); });
  std::vector<std::vector<test_case>> retries;
  std::vector<test_case> bystanders;
  for (const test_result& one : together.results) {
    if (has_failed(one))
      (has_suspect && !is_suspect(one) ? bystanders : retries.emplace_back()).push_back(one.check);
  }
  if (!bystanders.empty()) retries.push_back(bystanders);
  std::map<std::string, test_result> apart;
  for (const std::vector<test_case>& some : retries) {
    for (const test_result& one : judge(some, settings)) apart.emplace(one.check.name, one);
  }

  // A failure that no retry shows again is still a failure.
  const bool is_explained =
      std::ranges::any_of(apart, [](const auto& one) { return has_failed(one.second); });
  for (test_result& one : together.results) {
    if (!has_failed(one)) continue;
    if (is_explained || (has_suspect && !is_suspect(one))) {
      one = apart.at(one.check.name);
    } else {
      one.detail = "it passed alone, but together with other checks " + one.detail;
    }
  }
  return std::move(together.results);
}

}  // namespace medusa::cli
