#include "evaluation/live/engine.hpp"

#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "evaluation/input/text.hpp"
#include "evaluation/json.hpp"
#include "evaluation/live/stock_engines.hpp"
#include "evaluation/modes.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

constexpr double seconds_between_health_checks = 0.003;

template <typename Function, typename... Arguments>
bool call_driver(void* library, const char* name, Arguments... arguments) {
  auto* function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr && function(arguments...) == CUDA_SUCCESS;
}

void replace_all(std::string& text, std::string_view from, const std::string& to) {
  for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
}

// Returns the ids that {gpu} stands for. Each server gets its own CUDA_VISIBLE_DEVICES, which replaces the
// user's, so the ids are taken from the user's list where there is one.
std::vector<std::string> visible_gpus(int count) {
  std::vector<std::string> ids;
  std::string listed = medusa::settings::text("CUDA_VISIBLE_DEVICES");
  for (int i = 0; i < std::max(count, 1); ++i) {
    const std::size_t comma = std::min(listed.find(','), listed.size());
    ids.push_back(comma == 0 ? std::to_string(i) : listed.substr(0, comma));
    listed.erase(0, comma + 1);
  }
  return ids;
}

std::string last_part(std::string path) {
  path.erase(path.find_last_not_of('/') + 1);
  return path.substr(path.rfind('/') + 1);
}

}  // namespace

std::string machine::origin() const {
  return fmt::format("{} on {}", emulated ? "emulated" : "measured", device);
}

machine examine_machine(const std::string& driver_library) {
  machine found{.device = "a machine with no CUDA device", .driver = "none"};
  void* library = dlopen(driver_library.c_str(), RTLD_NOW | RTLD_LOCAL);
  std::array<char, 256> name{};
  CUdevice first = 0;
  int count = 0;
  int version = 0;
  if (library == nullptr || !call_driver<decltype(cuInit)>(library, "cuInit", 0U) ||
      !call_driver<decltype(cuDeviceGetCount)>(library, "cuDeviceGetCount", &count) ||
      !call_driver<decltype(cuDeviceGet)>(library, "cuDeviceGet", &first, 0) ||
      !call_driver<decltype(cuDeviceGetName)>(library, "cuDeviceGetName", name.data(), int{name.size() - 1},
                                              first) ||
      !call_driver<decltype(cuDriverGetVersion)>(library, "cuDriverGetVersion", &version)) {
    return found;
  }
  return {.device = name.data(),
          .driver = fmt::format("CUDA {}.{}", version / 1000, version % 1000 / 10),
          .gpus = count,
          .emulated = plain_name(name.data()).find("emulated") != std::string::npos};
}

engine::engine(live_harness& harness, machine host, engine_settings given)
    : harness(harness), host(std::move(host)), settings(std::move(given)) {
  if (settings.gpus.empty()) settings.gpus = visible_gpus(this->host.gpus);
  if (!settings.stock_engine.empty()) {
    settings.archive = harness.new_path(".medusa");
    add_stock_commands(settings, program("medusa"));
  }
  if (settings.name.empty()) {
    settings.name = !settings.model.empty() ? last_part(settings.model) : is_sample() ? "sample" : "engine";
  }
  if (settings.version.empty())
    settings.version = is_sample() ? "medusa-sample-llm " MEDUSA_VERSION : "unstated";
  if (!is_sample()) return;
  if (this->host.gpus == 0)
    fail("there is no GPU here. Pass --emulate to run on the emulator, or see `medusa doctor`");
  settings.archive = harness.new_path(".medusa");
  std::vector<std::string>& words = settings.arguments;
  const auto add_default = [&](const char* option, const std::string& value) {
    const auto is_given = [&](const std::string& word) { return word.starts_with(option); };
    if (std::ranges::none_of(words, is_given)) words.insert(words.end(), {option, value});
  };
  if (!settings.model.empty()) add_default("--model", settings.model);
  if (!this->host.emulated) return;
  add_default("--batch-sizes", "1,2,4,8,16");
  add_default("--profile-tokens", "64");
}

bool engine::runs(std::string_view mode) const {
  return (is_sample() || settings.commands.contains(mode)) &&
         (settings.modes.empty() || std::ranges::count(settings.modes, mode) != 0);
}

std::string engine::program(const std::string& name) const {
  const std::string path = settings.programs + '/' + name;
  if (access(path.c_str(), X_OK) != 0) fail_with_errno("this needs Medusa's samples, and cannot run " + path);
  return shell_word(path);
}

std::string engine::sample_command(std::string_view mode) const {
  std::string words = program("medusa-sample-llm");
  for (const std::string& word : settings.arguments) words += ' ' + shell_word(word);
  if (mode == eager_mode) words += " --eager";
  if (mode == async_mode || mode == restored_mode) words += " --async-load";
  return words + " --port {port}";
}

std::string engine::filled(std::string command, int slot, int port) const {
  replace_all(command, "{port}", std::to_string(port));
  replace_all(command, "{gpu}", settings.gpus[slot % settings.gpus.size()]);
  return command;
}

std::optional<double> engine::capture(bool with_check) {
  std::string command = settings.capture_command;
  if (is_sample()) {
    command = fmt::format("CUDA_VISIBLE_DEVICES={{gpu}} exec {} capture {} -o {} -- {}", program("medusa"),
                          with_check ? "" : "--no-check", shell_word(settings.archive),
                          sample_command(restored_mode));
  }
  if (command.empty()) return std::nullopt;
  captured_ = true;
  harness.announce(with_check ? "capturing" : "capturing, with no check");
  return run_command(harness, filled(command, 0, harness.new_port()), "the capture", 2 * settings.timeout)
      .seconds;
}

bool engine::needs_archive(std::string_view mode) const {
  return runs(mode) && (mode == restored_mode || (mode == async_mode && !settings.stock_engine.empty()));
}

void engine::prepare(std::string_view mode) {
  if (needs_archive(mode) && !captured_) capture(true);
}

std::string engine::command(std::string_view mode, int slot, int port, bool prespawned) const {
  if (!is_sample()) {
    return (prespawned ? "export MEDUSA_PRESPAWNED=1; " : "") +
           filled(settings.commands.find(mode)->second, slot, port);
  }
  const std::string runner = mode == restored_mode ? fmt::format("{} run {} --strict -- ", program("medusa"),
                                                                 shell_word(settings.archive))
                                                   : "";
  return filled(fmt::format("CUDA_VISIBLE_DEVICES={{gpu}} exec {}{}{}", runner, sample_command(mode),
                            prespawned ? " --wait-to-start" : ""),
                slot, port);
}

completion_request engine::request(int prompt_tokens, int output_tokens, std::uint64_t seed) const {
  return {settings.model, prompt_json(prompt_tokens, seed, settings.text_prompts), output_tokens};
}

server::server(const engine& tested, std::string_view mode, int slot, bool prespawned)
    : port(tested.harness.new_port()),
      spawned(tested.harness.now()),
      released(spawned),
      tested_(tested),
      mode_(mode),
      report_path_(tested.harness.new_path(".json")),
      process_(tested.harness, fmt::format("export {}={}; {}", settings::report, shell_word(report_path_),
                                           tested.command(mode, slot, port, prespawned))) {}

bool server::answers() {
  if (!health_check_ && tested_.harness.now() - last_health_check_ >= seconds_between_health_checks) {
    last_health_check_ = tested_.harness.now();
    health_check_.emplace(tested_.harness, port, tested_.settings.ready_path);
  }
  if (!health_check_ || !health_check_->advance()) return false;
  const bool is_up = health_check_->status / 100 == 2;
  health_check_.reset();
  return is_up;
}

bool server::advance() {
  if (ready || !error.empty()) return true;
  if (answers()) {
    ready = tested_.harness.now();
  } else if (const std::optional<int> status = process_.status()) {
    error = fmt::format("the {} server ended with status {} before it was ready; {}", mode_, *status,
                        process_.end_of_output());
  } else if (tested_.harness.now() - released > tested_.settings.timeout) {
    error =
        fmt::format("the {} server did not answer {} on 127.0.0.1:{} in {:g} s (--timeout); {}", mode_,
                    tested_.settings.ready_path, port, tested_.settings.timeout, process_.end_of_output());
  }
  return ready || !error.empty();
}

void server::await_waiting() {
  while (process_.output().find(waiting_line) == std::string::npos) {
    if (advance()) {
      fail("{}",
           !ready ? error
                  : fmt::format("the {} server cannot be pre-spawned: it must print \"{}\" and read a line "
                                "before it loads",
                                mode_, waiting_line));
    }
    tested_.harness.show_progress([&] { return std::string("waiting for a server to spawn"); });
    tested_.harness.wait();
  }
}

void server::release() {
  released = tested_.harness.now();
  process_.send_line();
}

void server::await_ready() {
  while (!advance()) {
    tested_.harness.show_progress(
        [&] { return fmt::format("loading for {:.0f} s", tested_.harness.now() - released); });
    tested_.harness.wait(seconds_between_health_checks);
  }
  if (!ready) fail("{}", error);
}

void server::await_stop() {
  while (!stop()) tested_.harness.wait();
}

std::optional<std::string> server::get(const std::string& target) const {
  const double began = tested_.harness.now();
  http_call call(tested_.harness, port, target);
  while (!call.advance() && tested_.harness.now() - began < tested_.settings.timeout) tested_.harness.wait();
  return call.status == 200 ? std::optional(call.body) : std::nullopt;
}

std::string server::medusa_report() const {
  return access(report_path_.c_str(), R_OK) == 0 ? read_whole_file(report_path_) : "";
}

std::string server::miss() const {
  const std::string text = medusa_report();
  if (text.empty() && tested_.is_sample()) return "Medusa wrote no report; is MEDUSA_DISABLE set?";
  if (!text.ends_with("}\n")) return "";  // there is no report, or a rank is still writing it
  const json_document report(text);
  for (std::size_t rank = 0; rank < report.list_size("/ranks"); ++rank) {
    for (std::size_t i = 0; i < report.list_size(fmt::format("/ranks/{}/stages", rank)); ++i) {
      const std::string stage = fmt::format("/ranks/{}/stages/{}", rank, i);
      if (report.text(stage + "/outcome") == "miss")
        return report.text(stage + "/message").value_or("a miss");
    }
  }
  return "";
}

std::vector<completion> complete(const engine& tested, const server& target,
                                 const std::vector<completion_request>& requests) {
  std::vector<completion> all;
  all.reserve(requests.size());
  for (const completion_request& each : requests)
    all.emplace_back(tested.harness, target.port, each, tested.settings.timeout);
  for (std::size_t ended = 0; (ended = std::ranges::count_if(all, &completion::advance)) < all.size();) {
    tested.harness.show_progress(
        [&] { return fmt::format("{} of {} answers have come", ended, all.size()); });
    tested.harness.wait(0.05);
  }
  for (const completion& each : all) {
    if (!each.error.empty()) fail("a request failed: {}", each.error);
  }
  return all;
}

}  // namespace medusa::eval
