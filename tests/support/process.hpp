// Runs programs for tests.
#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "tests/support/files.hpp"

namespace medusa::testing {

using command = std::vector<std::string>;

// Changes to this process's environment. A variable with no value is removed.
using environment = std::map<std::string, std::optional<std::string>>;

struct outcome {
  int status = 0;  // the exit status, or 128 plus the signal
  std::string out;
  std::string err;
};

std::ostream& operator<<(std::ostream& stream, const outcome& result);

// A program in a process group of its own, which is killed if it outlives this object.
class process {
 public:
  explicit process(const command& arguments, const environment& changes = {});
  ~process();
  process(const process&) = delete;
  process& operator=(const process&) = delete;

  [[nodiscard]] pid_t id() const { return id_; }
  [[nodiscard]] std::string out() const;
  [[nodiscard]] std::string err() const;

  // Both throw when the time is up, which only a hang should cause.
  outcome wait(int seconds = 300);
  void wait_for_output(const std::string& text, int seconds = 300) const;

 private:
  temporary_folder folder_;
  pid_t id_ = -1;
  bool ended_ = false;
};

[[nodiscard]] outcome run(const command& arguments, const environment& changes = {});
[[nodiscard]] command operator+(command first, const command& second);

// Whether libcuda.so.1, as this process's library path finds it, is the emulator.
[[nodiscard]] bool on_emulator();

}  // namespace medusa::testing
