// The engine under test: a command for each mode, and the server processes that those start.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "evaluation/live/client.hpp"
#include "evaluation/live/session.hpp"

namespace medusa::eval {

// A pre-spawned server prints this, and loads only when a line comes on its standard input.
inline constexpr std::string_view waiting_line = "waiting to start";

struct machine {
  std::string device;  // a GPU's model
  std::string driver;
  int gpus = 0;
  bool emulated = false;

  [[nodiscard]] std::string origin() const;
};

// Asks the driver at this path, without making a context. There are no GPUs if it cannot be loaded.
[[nodiscard]] machine examine_machine(const std::string& driver_library);

struct engine_settings {
  std::string programs;                                      // the folder that holds `medusa`
  std::map<std::string, std::string, std::less<>> commands;  // by mode; none for the sample engine
  std::vector<std::string> modes;                            // to run; none for all
  std::vector<std::string> sample_arguments;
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
  engine(session& owner, machine host, engine_settings settings);

  [[nodiscard]] bool is_sample() const { return settings.commands.empty(); }
  // Whether the mode has a command and was asked for.
  [[nodiscard]] bool runs(std::string_view mode) const;
  [[nodiscard]] std::string origin() const { return host.origin(); }
  [[nodiscard]] std::string program(const std::string& name) const;

  // Makes the archive, if there is a way to, and returns the seconds that this took.
  std::optional<double> capture(bool with_check);
  // Captures, if this mode needs an archive that is not made yet.
  void prepare(std::string_view mode);

  [[nodiscard]] std::string command(std::string_view mode, int slot, int port, bool prespawned) const;
  [[nodiscard]] completion_request request(int prompt_tokens, int output_tokens, std::uint64_t seed) const;

  session& owner;
  machine host;
  engine_settings settings;

 private:
  [[nodiscard]] std::string sample_command(std::string_view mode) const;
  [[nodiscard]] std::string filled(std::string command, int slot, int port) const;

  bool captured_ = false;
};

// One server process. Times are the session's.
class server {
 public:
  server(const engine& kind, std::string_view mode, int slot, bool prespawned);

  // Waits until a pre-spawned server says that it is waiting. Throws if it ends or serves instead.
  void await_waiting();
  // Lets a pre-spawned server load.
  void release();
  // True once it is ready or has failed.
  bool advance();
  // Throws if it fails.
  void await_ready();
  // As child::stop.
  bool stop() { return process_.stop(); }
  void await_stop();

  // The body, if the answer is 200.
  [[nodiscard]] std::optional<std::string> get(const std::string& target) const;
  // What `medusa run --report` would have written; empty if Medusa wrote nothing.
  [[nodiscard]] std::string medusa_report() const;
  // Why this start did not restore, if Medusa reports a miss.
  [[nodiscard]] std::string miss() const;

  const int port;
  const double spawned;
  double released;
  std::optional<double> ready;
  std::string error;

 private:
  bool answers();

  const engine& kind_;
  std::string mode_;
  std::string report_path_;
  child process_;
  std::optional<http_call> probe_;
  double last_probe_ = -1;
};

// Sends the requests together, and returns when all have ended. Throws if one fails.
[[nodiscard]] std::vector<completion> complete(const engine& kind, const server& target,
                                               const std::vector<completion_request>& requests);

}  // namespace medusa::eval
