#include "cli/commands.hpp"
#include "cli/output.hpp"

int main(int count, char** arguments) {
  using namespace medusa::cli;
  return reporting_errors([&] {
    const invocation call = parse_arguments({arguments + (count > 0 ? 1 : 0), arguments + count});
    return call.action == nullptr ? call.status : call.action(call.chosen);
  });
}
