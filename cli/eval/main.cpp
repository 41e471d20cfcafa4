// The program `medusa-evaluation`. `medusa eval` replaces itself with it, and passes the arguments after
// "eval". It is a program of its own so that a serving image can leave it out.
#include "cli/eval/commands.hpp"
#include "cli/output.hpp"
#include "cli/supervisor.hpp"

int main(int count, char** arguments) {
  using namespace medusa::cli;
  return reporting_errors([&] {
    int status = 0;
    const std::optional<eval_options> chosen =
        parse_eval_arguments({arguments + (count > 0 ? 1 : 0), arguments + count}, status);
    if (!chosen) return status;
    if (chosen->experiment.empty()) return simulate_figures(*chosen);
    if (chosen->experiment == "simulate") return simulate_given(*chosen);
    if (chosen->experiment == "fit") return fit(*chosen);
    if (chosen->experiment == "report") return report(*chosen);
    return supervise([&](const std::string& folder) { return run_live(*chosen, folder); });
  });
}
