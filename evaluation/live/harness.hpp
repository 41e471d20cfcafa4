// The harness is what all live experiments share: a clock, one wait on all their sockets, progress messages,
// temporary files and ports. An experiment runs on one thread, and never blocks except in `wait`.
#pragma once

#include <chrono>
#include <functional>
#include <set>
#include <string>

#include "support/error.hpp"
#include "support/file.hpp"

namespace medusa::eval {

// Thrown when the user asks to stop, as with Ctrl-C.
class interruption : public error {
 public:
  interruption() : error("interrupted") {}
};

class live_harness {
 public:
  // `folder` is a private folder for temporary files. `stop_asked` says, without blocking, whether to stop.
  live_harness(std::string folder, std::function<bool()> stop_asked);

  // Seconds since the harness was made.
  [[nodiscard]] double now() const;
  // Waits until a watched socket is ready or the time is up. Throws `interruption` after a request to stop.
  void wait(double seconds = 0.004);
  void watch(const descriptor& socket) const;

  // Logs the start of a piece of work.
  void announce(const std::string& title);
  // Logs the line under the last announced title, unless progress was logged in the last few seconds.
  void show_progress(const std::function<std::string()>& line);

  // A path in the temporary folder that has not been used.
  [[nodiscard]] std::string new_path(const std::string& ending);
  // A free loopback port that this harness has not handed out lately.
  [[nodiscard]] int new_port();

 private:
  std::string folder_;
  std::function<bool()> stop_asked_;
  descriptor events_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  std::string title_;
  double last_progress_ = 0;
  int paths_ = 0;
  std::set<int> ports_;
};

}  // namespace medusa::eval
