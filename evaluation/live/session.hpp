// What all live experiments share: one thread that waits on every socket, a clock, and the programs it
// starts.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "support/error.hpp"
#include "support/file.hpp"

namespace medusa::eval {

class interruption : public error {
 public:
  interruption() : error("interrupted") {}
};

class session {
 public:
  // `scratch` is a private folder. `stop_asked` does not block.
  session(std::string scratch, std::function<bool()> stop_asked);

  // Seconds since the session began.
  [[nodiscard]] double now() const;
  // Until a watched socket has news or the time is up. Throws `interruption` after a request to stop.
  void wait(double seconds = 0.004);
  void watch(const descriptor& socket) const;

  // Logs the start of a piece of work.
  void announce(const std::string& title);
  // Logs the line, after that title, if no progress has been shown for a few seconds.
  void show_progress(const std::function<std::string()>& line);

  [[nodiscard]] std::string new_path(const std::string& ending);
  // A free loopback port that this session has not handed out lately.
  [[nodiscard]] int new_port();

 private:
  std::string scratch_;
  std::function<bool()> stop_asked_;
  descriptor events_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  std::string title_;
  double last_progress_ = 0;
  int paths_ = 0;
  std::set<int> ports_;
};

[[nodiscard]] std::string shell_word(const std::string& text);

// A shell command in a process group of its own, which is stopped when this object goes.
class child {
 public:
  child(session& owner, const std::string& command);
  ~child();
  child(const child&) = delete;
  child& operator=(const child&) = delete;

  // Writes a line to its standard input.
  void send_line() const;
  // Sends SIGTERM, and from a later call SIGKILL if that did not help. True once the whole group has gone.
  bool stop();
  // Its exit status, or 128 plus the signal, once it has ended.
  [[nodiscard]] std::optional<int> status();
  // What it has written to both streams.
  [[nodiscard]] std::string output() const;
  [[nodiscard]] std::string last_words() const;

 private:
  [[nodiscard]] bool is_gone();

  session& owner_;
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
finished_command run_command(session& owner, const std::string& command, const std::string& what,
                             double timeout);

}  // namespace medusa::eval
