#include "cli/commands.hpp"
#include "cli/eval.hpp"
#include "cli/output.hpp"

int main(int count, char** arguments) {
  using namespace medusa::cli;
  return reporting_errors([&] {
    if (count > 1 && arguments[1] == std::string_view("eval"))
      return evaluate({arguments + 2, arguments + count});
    const invocation call = parse_arguments({arguments + (count > 0 ? 1 : 0), arguments + count});
    return call.action == nullptr ? call.status : call.action(call.chosen);
  });
}
