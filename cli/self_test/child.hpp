// Runs one of the self-test's commands in processes of its own, so that a crash or a hang ends only those.
#pragma once

#include <string>
#include <vector>

namespace medusa::cli {

// A line of self_test/protocol.hpp.
struct test_message {
  std::string word;
  std::string check;
  std::string text;
};

struct child_output {
  std::string problem;  // empty if it exited with 0, and otherwise such as "exited with status 1"
  std::vector<test_message> messages;
  std::vector<std::string> out;    // the other lines of its standard output
  std::vector<std::string> log;    // Medusa's lines on its standard error, without "medusa: "
  std::vector<std::string> other;  // the other lines there
};

// The command counts as hung, and is stopped, once it has sent no message for `patience` seconds. Its output
// is kept in `folder`. For use under supervise().
[[nodiscard]] child_output run_child(const std::vector<std::string>& command, const std::string& folder,
                                     double patience);

}  // namespace medusa::cli
