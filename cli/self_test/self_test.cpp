// `medusa doctor --self-test`. The checks themselves are in another program, built from self_test/. This
// process never loads the driver, so it outlives whatever the driver does.

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "cli/commands.hpp"
#include "cli/doctor.hpp"
#include "cli/environment.hpp"
#include "cli/installation.hpp"
#include "cli/output.hpp"
#include "cli/process_tree.hpp"
#include "cli/self_test/child.hpp"
#include "cli/self_test/report.hpp"
#include "cli/self_test/trial.hpp"
#include "cli/supervisor.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

constexpr double default_patience = 20;
constexpr const char* everything = "every capture and restore";

// The variables that stand for the command's flags, or that choose an archive, are meant for the user's
// engine. Those of the address range stay, because the engine will have to work with that range.
void prepare_variables(const std::string& folder) {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view whole = *entry;
    if (whole.starts_with("MEDUSA_") && !whole.starts_with("MEDUSA_RANGE_") &&
        !whole.starts_with("MEDUSA_EMULATOR_"))
      names.emplace_back(whole.substr(0, whole.find('=')));
  }
  for (const std::string& name : names) unsetenv(name.c_str());
  set_variable("TMPDIR", folder);
  // NCCL's two ranks must meet on this host alone, whatever the user's cluster is set up for.
  unsetenv("NCCL_COMM_ID");
  set_variable("NCCL_SOCKET_IFNAME", "lo");
  set_variable("NCCL_NET", "Socket");
  set_variable("NCCL_NET_PLUGIN", "none");
  set_variable("NCCL_RAS_ENABLE", "0");
}

// No check uses more than two GPUs, and the driver takes longer to start with each one that it sees.
void hide_further_gpus() {
  constexpr const char* name = "CUDA_VISIBLE_DEVICES";
  const std::string visible = std::getenv(name) != nullptr ? std::getenv(name) : "0,1";
  set_variable(name, visible.substr(0, visible.find(',', visible.find(',') + 1)));
}

// Runs `medusa doctor`, and takes each of its lines for a check.
test_results run_doctor(const trial_settings& settings) {
  const child_output output = run_child({settings.medusa, "doctor"}, settings.folder, settings.patience);
  test_results results;
  for (const std::string& line : output.out) {
    if (const std::optional<medusa::finding> found = parse_doctor_line(line)) {
      const char* feature = found->subject == "pinned memory" ? "stages that use pinned memory" : everything;
      results.push_back({{found->subject, "doctor", feature},
                         found->good ? test_outcome::passed : test_outcome::failed,
                         found->detail});
    }
  }
  const bool has_failures = std::ranges::count(results, test_outcome::failed, &test_result::outcome) != 0;
  if (!output.problem.empty() &&
      !(has_failures && output.problem == ending_text(W_EXITCODE(failure_status, 0)))) {
    results.push_back({{"doctor", "doctor", everything},
                       test_outcome::failed,
                       "`medusa doctor` " + output.problem,
                       output.log,
                       output.other});
  }
  return results;
}

std::vector<test_case> list_checks(const trial_settings& settings) {
  const child_output output = run_child({settings.program, "list"}, settings.folder, settings.patience);
  if (!output.problem.empty() || output.messages.empty()) {
    fail("cannot list the checks: {} {}{}", settings.program,
         output.problem.empty() ? "named none" : output.problem,
         output.other.empty() ? "" : ": " + output.other.back());
  }
  std::vector<test_case> checks;
  for (const test_message& message : output.messages) {
    const std::size_t tab = message.text.find('\t');
    checks.push_back({message.check, message.text.substr(0, tab), message.text.substr(tab + 1)});
  }
  return checks;
}

void keep_only(const std::vector<std::string>& names, std::vector<test_case>& checks) {
  for (const std::string& name : names) {
    if (std::ranges::count(checks, name, &test_case::name) != 0) continue;
    std::string known;
    for (const test_case& one : checks) known += (known.empty() ? "" : ", ") + one.name;
    fail("--only names {}, which is not a check. The checks are {}", in_quotes(name), known);
  }
  std::erase_if(checks, [&](const test_case& one) { return std::ranges::count(names, one.name) == 0; });
}

void run_checks(const options& chosen, const std::string& folder, test_report& report) {
  const trial_settings settings{program_folder() + "/medusa", self_test_program(), folder,
                                chosen.timeout != 0 ? chosen.timeout : default_patience};
  if (chosen.emulate) put_emulator_on_library_path();
  prepare_variables(folder);
  for (const test_result& result : run_doctor(settings)) {
    report.add(result);
    if (result.outcome == test_outcome::failed && result.check.name == "driver") {
      fail("the self-test needs a GPU and NVIDIA's driver{}",
           chosen.emulate ? ", or an emulator that starts" : ". Without them, add --emulate");
    }
  }

  hide_further_gpus();
  std::vector<test_case> checks = list_checks(settings);
  if (!chosen.only.empty()) keep_only(chosen.only, checks);
  for (auto first = checks.begin(); first != checks.end();) {
    const auto last =
        std::find_if(first, checks.end(), [&](const test_case& one) { return one.group != first->group; });
    const test_results results = judge({first, last}, settings);
    for (; first != last; ++first) {
      report.add(
          *std::ranges::find(results, first->name, [](const test_result& one) { return one.check.name; }));
    }
  }
}

}  // namespace

int run_self_test(const options& chosen) {
  return supervise([&](const std::string& folder) {
    test_report report(chosen.self_test_output, chosen.emulate);
    const progress clock;
    const int status = reporting_errors([&] {
      run_checks(chosen, folder, report);
      return 0;
    });
    report.finish(status == 0, clock.seconds());
    return report.count(test_outcome::failed) == 0 ? status : failure_status;
  });
}

}  // namespace medusa::cli
