// The shell commands that a live experiment starts.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "evaluation/live/harness.hpp"

namespace medusa::eval {

// Quotes the text, so that a shell takes it as one word.
[[nodiscard]] std::string shell_word(const std::string& text);

// A shell command in a process group of its own, which the destructor stops.
class child_process {
 public:
  child_process(live_harness& harness, const std::string& command);
  ~child_process();
  child_process(const child_process&) = delete;
  child_process& operator=(const child_process&) = delete;

  // Writes a line to its standard input.
  void send_line() const;
  // Call this repeatedly. The first call sends SIGTERM, and one that comes ten seconds later sends SIGKILL.
  // Returns true once every process of the group has ended.
  bool stop();
  // Its exit status, or 128 plus the signal, once it has ended.
  [[nodiscard]] std::optional<int> status();
  // All that it has written to standard output and standard error.
  [[nodiscard]] std::string output() const;
  // The end of that output, worded for an error message.
  [[nodiscard]] std::string end_of_output() const;

 private:
  [[nodiscard]] bool is_gone();

  live_harness& harness_;
  std::string log_;
  descriptor input_;
  pid_t id_ = 0;
  std::optional<int> status_;
  std::optional<double> asked_to_stop_;
  bool gone_ = false;
};

struct finished_command {
  std::string output;
  double seconds = 0;
};
// Throws unless the command ends with 0 in time. `what` names it in errors.
finished_command run_command(live_harness& harness, const std::string& command, const std::string& what,
                             double timeout);

}  // namespace medusa::eval
