// The engine under test: a command for each mode, and the server processes that those start.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "evaluation/live/child_process.hpp"
#include "evaluation/live/client.hpp"

namespace medusa::eval {

// A pre-spawned server is started ahead of time, so that its cold start leaves out the start of the process.
// It prints this line, and loads its model only when a line comes on its standard input.
inline constexpr std::string_view waiting_line = "waiting to start";

struct machine {
  std::string device;  // a GPU's model
  std::string driver;
  int gpus = 0;
  bool emulated = false;

  [[nodiscard]] std::string origin() const;
};

// Asks the CUDA driver at this path about the GPUs, without making a context. If the driver cannot be loaded,
// the machine has no GPUs.
[[nodiscard]] machine examine_machine(const std::string& driver_library);

struct engine_settings {
  std::string programs;                                      // the folder that holds `medusa`
  std::map<std::string, std::string, std::less<>> commands;  // by mode; empty for the sample engine
  std::vector<std::string> modes;                            // the modes to run; empty for all
  std::string stock_engine;            // its commands are made up, in place of the user's
  std::vector<std::string> arguments;  // for the sample engine or the stock one
  std::string capture_command;
  std::string archive;
  std::string model;
  std::string name;
  std::string version;
  std::string ready_path = "/health";
  std::vector<std::string> gpus;  // what {gpu} stands for, in turn
  bool text_prompts = false;
  double timeout = 600;  // seconds for a start or a request
};

class engine {
 public:
  engine(live_harness& harness, machine host, engine_settings settings);

  [[nodiscard]] bool is_sample() const { return settings.commands.empty(); }
  // Whether the mode has a command and was asked for.
  [[nodiscard]] bool runs(std::string_view mode) const;
  [[nodiscard]] std::string origin() const { return host.origin(); }
  [[nodiscard]] std::string program(const std::string& name) const;

  // Runs `medusa capture`, or the user's capture command, and returns the seconds that it took. Returns
  // nothing if the user's engine has no capture command.
  std::optional<double> capture(bool with_check);
  [[nodiscard]] bool needs_archive(std::string_view mode) const;
  // Captures, if this mode needs an archive that is not made yet.
  void prepare(std::string_view mode);

  [[nodiscard]] std::string command(std::string_view mode, int slot, int port, bool prespawned) const;
  [[nodiscard]] completion_request request(int prompt_tokens, int output_tokens, std::uint64_t seed) const;

  live_harness& harness;
  machine host;
  engine_settings settings;

 private:
  [[nodiscard]] std::string sample_command(std::string_view mode) const;
  [[nodiscard]] std::string filled(std::string command, int slot, int port) const;

  bool captured_ = false;
};

// One server process. Times are on the harness's clock.
class server {
 public:
  server(const engine& tested, std::string_view mode, int slot, bool prespawned);

  // Waits until a pre-spawned server says that it is waiting. Throws if it ends or serves instead.
  void await_waiting();
  // Lets a pre-spawned server load.
  void release();
  // Checks on the server without blocking. Returns true once it is ready or has failed.
  bool advance();
  // Waits until the server is ready. Throws if it fails to start.
  void await_ready();
  // As child_process::stop.
  bool stop() { return process_.stop(); }
  void await_stop();

  // Sends a GET request, and returns the body if the status is 200.
  [[nodiscard]] std::optional<std::string> get(const std::string& target) const;
  // What `medusa run --report` would have written; empty if Medusa wrote nothing.
  [[nodiscard]] std::string medusa_report() const;
  // Why this start did not restore, if Medusa reports a miss; otherwise empty.
  [[nodiscard]] std::string miss() const;

  const int port;
  const double spawned;         // when the process started
  double released;              // when it was allowed to load
  std::optional<double> ready;  // when it first answered a health check
  std::string error;

 private:
  bool answers();

  const engine& tested_;
  std::string mode_;
  std::string report_path_;
  child_process process_;
  std::optional<http_call> health_check_;
  double last_health_check_ = -1;
};

// Sends the requests together, and returns when all have ended. Throws if one fails.
[[nodiscard]] std::vector<completion> complete(const engine& tested, const server& target,
                                               const std::vector<completion_request>& requests);

}  // namespace medusa::eval
