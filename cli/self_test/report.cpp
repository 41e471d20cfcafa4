#include "cli/self_test/report.hpp"

#include <fcntl.h>
#include <gnu/libc-version.h>
#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/output.hpp"
#include "support/error.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

using json = nlohmann::ordered_json;

constexpr int report_format = 1;

// These change how the driver or Medusa behaves, so the file says which of them are set.
constexpr std::array telling_variables{
    "CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING", "CUDA_MPS_PIPE_DIRECTORY", "CUDA_VISIBLE_DEVICES",
    "LD_LIBRARY_PATH",      "LD_PRELOAD",          settings::range_base,      settings::range_size};

// Only the numbers, since the rest of a kernel's release can name whoever built it.
std::string linux_version() {
  utsname system{};
  uname(&system);
  const std::string release = system.release;
  return release.substr(0, release.find_first_not_of("0123456789."));
}

file open_for_results(const std::string& path) {
  try {
    return {path, O_WRONLY | O_CREAT | O_TRUNC};
  } catch (const error& problem) {
    fail("{}. The self-test writes its results there, so give -o a file that it can write", problem.what());
  }
}

}  // namespace

test_report::test_report(const std::string& path, bool is_emulated)
    : target_(open_for_results(path)), is_emulated_(is_emulated) {
  for (const char* name : telling_variables) {
    if (!settings::text(name).empty()) variables_set_.emplace_back(name);
  }
}

void test_report::add(const test_result& result) {
  results_.push_back(result);
  constexpr std::array labels{"ok", "skip", "FAILED"};
  std::string line =
      fmt::format("{:<6} {:<20} ", labels.at(static_cast<std::size_t>(result.outcome)), result.check.name);
  if (result.outcome == test_outcome::failed)
    line += fmt::format("This affects {}. Cause: ", result.check.feature);
  line += result.detail;
  print_line(line.substr(0, line.find_last_not_of(' ') + 1));
  for (const std::string& other : result.other_output) log_line(result.check.name + " printed: " + other);
}

std::size_t test_report::count(test_outcome outcome) const {
  return std::ranges::count(results_, outcome, &test_result::outcome);
}

// Each text that is not a constant goes through the redactor. The output of other software, such as NCCL's,
// is left out altogether, since there is no knowing what it holds.
std::string test_report::text(bool is_complete, double seconds) const {
  constexpr std::array outcomes{"passed", "skipped", "failed"};
  json machine{
      {"linux", linux_version()}, {"glibc", gnu_get_libc_version()}, {"variables_set", variables_set_}};
  json checks = json::array();
  for (const test_result& result : results_) {
    const test_case& check = result.check;
    json entry{{"name", check.name},
               {"group", check.group},
               {"outcome", outcomes.at(static_cast<std::size_t>(result.outcome))},
               {"affects", check.feature}};
    if (check.group != "doctor" || result.outcome != test_outcome::passed) {
      if (!result.detail.empty()) entry["detail"] = redact_(result.detail);
    } else if (check.name == "driver" || check.name.starts_with("GPU ")) {
      // Images often have a variable that holds the driver's version. A real driver's answers come from no
      // variable, so they are kept whole.
      machine[check.name] = is_emulated_ ? redact_(result.detail) : printable(result.detail);
    }
    for (const std::string& line : result.log) entry["log"].push_back(redact_(line));
    checks.push_back(std::move(entry));
  }
  const json whole{{"format", report_format},
                   {"medusa", MEDUSA_VERSION},
                   {"emulated", is_emulated_},
                   {"complete", is_complete},
                   {"seconds", std::round(seconds * 10) / 10},
                   {"passed", count(test_outcome::passed)},
                   {"skipped", count(test_outcome::skipped)},
                   {"failed", count(test_outcome::failed)},
                   {"machine", machine},
                   {"checks", checks}};
  return whole.dump(2, ' ', false, json::error_handler_t::replace) + '\n';
}

void test_report::finish(bool is_complete, double seconds) const {
  target_.write(text(is_complete, seconds));
  print_line(fmt::format("{} passed, {} skipped and {} failed, in {:.1f} s{}. For a bug report, attach {}",
                         count(test_outcome::passed), count(test_outcome::skipped),
                         count(test_outcome::failed), seconds, is_emulated_ ? " (emulated)" : "",
                         target_.path()));
}

}  // namespace medusa::cli
