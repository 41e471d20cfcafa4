#include "cli/commands.hpp"
#include "cli/environment.hpp"
#include "cli/installation.hpp"
#include "cli/output.hpp"

int main(int count, char** arguments) {
  using namespace medusa::cli;
  return reporting_errors([&] {
    std::vector<std::string> words(arguments + (count > 0 ? 1 : 0), arguments + count);
    // The evaluation is a program of its own. It replaces this process, so the process id, the signals and
    // the exit status that the user sees are its own.
    if (!words.empty() && words.front() == "eval") {
      words.front() = evaluation_program();
      return execute(std::move(words));
    }
    const invocation call = parse_arguments(std::move(words));
    return call.action == nullptr ? call.status : call.action(call.chosen);
  });
}
