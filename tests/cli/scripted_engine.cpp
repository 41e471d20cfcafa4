// Writes the journals that libmedusa.so would, as its arguments say, so that tests can give `medusa capture`
// any story. Each argument is a step, STEP or STEP=VALUE. With "1:" or "2:" before it, only that start takes
// it. The variable STEPS holds more of them, for captures that differ although their commands are the same.
// Words that begin with "--" are ignored.
#include <arpa/inet.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <sstream>

#include "serialization/archive.hpp"
#include "serialization/journal_reader.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"
#include "tests/serialization/samples.hpp"

namespace medusa::testing {
namespace {

void say(const std::string& line) { file("standard output", descriptor(dup(1))).write(line + '\n'); }

[[noreturn]] void hang() {
  while (true) pause();
}

// Answers 503 twice, and then calls `warm_up` and answers 200.
[[noreturn]] void serve(const std::string& port, const std::function<void()>& warm_up) {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  const int on = 1;
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  const sockaddr_in address{AF_INET, htons(std::stoi(port)), {htonl(INADDR_LOOPBACK)}};
  if (bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
    fail_with_errno("bind");
  if (listen(listener, 8) != 0) fail_with_errno("listen");
  say("listening");
  for (int count = 0;; ++count) {
    const file client("a client", descriptor(accept(listener, nullptr, nullptr)));
    std::string request(1024, '\0');
    if (read(client.number(), request.data(), request.size()) <= 0) continue;
    if (count == 2) warm_up();
    const bool is_known = request.starts_with("GET /health?x=1 HTTP/1.1\r\n");
    client.write(!is_known   ? "HTTP/1.1 404 No\r\n\r\n"
                 : count < 2 ? "HTTP/1.1 503 No\r\n\r\n"
                             : "HTTP/1.1 204 OK\r\n\r\n");
  }
}

// Adds a line to the file that NOTES names, which several engines share.
void note(const std::string& line) {
  file(settings::text("NOTES"), O_WRONLY | O_CREAT | O_APPEND).write(line + '\n');
}

// Waits to be stopped, and then takes this many milliseconds to end. The step "defer-stop" must come first.
[[noreturn]] void linger(const std::string& milliseconds) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigwaitinfo(&signals, nullptr);
  note("stopped");
  usleep(std::stoi(milliseconds) * 1000);
  note("ended");
  _exit(1);
}

// A grandchild in a session of its own, whose parent has gone.
void leave_daemon(bool obeys) {
  const auto before = std::signal(SIGTERM, obeys ? SIG_DFL : SIG_IGN);
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) fail_with_errno("pipe");
  if (fork() == 0) {
    setsid();
    if (fork() != 0) _exit(0);
    say(fmt::format("pid {}", getpid()));
    close(ends[1]);
    hang();
  }
  close(ends[1]);
  (void)file("a pipe", descriptor(ends[0])).read_to_end();
  std::signal(SIGTERM, before);
}

class engine {
 public:
  [[nodiscard]] bool is_checking() const { return checking_; }

  void take(const std::string& step, const std::string& value) {
    if (!tell(step, value) && !act(step, value)) fail("unknown step {}", step);
  }

 private:
  // Steps that write journals. One process stands for several: "process" begins the next one's.
  bool tell(const std::string& step, const std::string& value) {
    const std::string first = value.substr(0, value.find('/'));
    const std::string second = value.substr(value.find('/') + 1);
    if (step == "gpu") {
      began_.machine.gpu = value;
    } else if (step == "machine-of") {
      began_.machine = archive(value).index().machine;
    } else if (step == "job") {
      began_.capture_id = std::stoull(value);
    } else if (step == "config") {
      config_ = value;
    } else if (step == "process") {
      began_.rank = std::stoi(first);
      began_.world_size = std::stoi(second);
      begin();
    } else if (step == "stage") {
      end_stage(value);
    } else if (step == "unsaved") {
      journal().append(checking_ ? journal_entry(stage_checked{value, "always_runs"})
                                 : stage_recorded{{.name = value, .always_runs = "node 3 calls the host"}});
    } else if (step == "outcome") {
      journal().append(stage_checked{first, second, second == "miss" ? "buffer_moved" : "",
                                     second == "miss" ? "it moved" : ""});
    } else if (step == "held") {
      journal().append(memory_held{std::stoull(value)});
    } else if (step == "warn") {
      journal().append(warning_given{value});
    } else if (step == "fail") {
      journal().append(recording_failed{value});
    } else if (step == "ready") {
      journal().append(became_ready{});
    } else if (step == "first-ready") {
      journals_.front().append(became_ready{});
    } else if (step == "process-ends") {
      journals_.pop_back();
    } else if (step == "scribble") {
      file(journals_in(settings::text(settings::journal)).at(0), O_WRONLY | O_APPEND)
          .write(std::string(std::stoi(value), 'x'));
    } else {
      return false;
    }
    return true;
  }

  bool act(const std::string& step, const std::string& value) {
    if (step == "exit") _exit(std::stoi(value));
    if (step == "hang") hang();
    if (step == "serve") serve(value, [&] { end_stage("warm-up"); });
    if (step == "say") {
      say(value);
    } else if (step == "env") {
      const char* text = std::getenv(value.c_str());
      say(value + (text == nullptr ? " is not set" : std::string("=") + text));
    } else if (step == "pid") {
      say(fmt::format("pid {}", getpid()));
    } else if (step == "parent") {
      say(fmt::format("parent {}", getppid()));
    } else if (step == "maps") {
      say(read_whole_file("/proc/self/maps"));
    } else if (step == "input") {
      say("read " + file("standard input", descriptor(dup(0))).read_to_end());
    } else if (step == "sleep") {
      usleep(std::stoi(value) * 1000);
    } else if (step == "await") {
      glob_t found{};
      while (glob(value.c_str(), 0, nullptr, &found) != 0) usleep(5000);
      globfree(&found);
    } else if (step == "touch") {
      static_cast<void>(file(value, O_WRONLY | O_CREAT));
    } else if (step == "note") {
      note(value);
    } else if (step == "defer-stop") {
      sigset_t signals;
      sigemptyset(&signals);
      sigaddset(&signals, SIGTERM);
      sigprocmask(SIG_BLOCK, &signals, nullptr);
    } else if (step == "linger") {
      linger(value);
    } else if (step == "signal") {
      raise(std::stoi(value));
    } else if (step == "daemon") {
      leave_daemon(value != "stubborn");
    } else {
      return false;
    }
    return true;
  }

  // It has no memory to compare, so it serves all the command's requests in advance.
  void begin() {
    journal_writer& added = journals_.emplace_back(settings::text(settings::journal));
    added.append(began_);
    added.append(state_seen{.is_final = true});
    added.append(request_served{request::finish});
  }

  journal_writer& journal() {
    if (journals_.empty()) begin();
    return journals_.back();
  }

  void end_stage(const std::string& name) {
    if (checking_) return journal().append(stage_checked{name, "restored", "", "", 500'000});
    stage_record stage = sample_stage(journal());
    stage.config = put_record(journal(), config_record{false, {{"model", config_}}});
    const placement one{{{++stages_, memory_kind::device, 0, 4096}, 0}, sample_output};
    journal().append(
        stage_recorded{put_stage(journal(), name, stage, {sample_graph(1), sample_graph(2)}), {one}});
  }

  bool checking_ = !settings::text(settings::archive).empty();
  process_began began_{0, 1, 1, sample_machine(), sample_addresses};
  std::string config_ = "tiny";
  std::uint32_t stages_ = 0;
  std::list<journal_writer> journals_;
};

}  // namespace
}  // namespace medusa::testing

int main(int count, char** arguments) try {
  medusa::testing::engine engine;
  std::vector<std::string> words(arguments + 1, arguments + count);
  std::istringstream more(medusa::settings::text("STEPS"));
  for (std::string word; std::getline(more, word);) words.push_back(word);
  for (std::string& word : words) {
    if (word.starts_with("--") || word.starts_with(engine.is_checking() ? "1:" : "2:")) continue;
    if (word.find(':') == 1) word.erase(0, 2);
    const std::size_t equals = word.find('=');
    engine.take(word.substr(0, equals), equals == std::string::npos ? "" : word.substr(equals + 1));
  }
  return 0;
} catch (const std::exception& problem) {
  medusa::log_line(std::string("scripted_engine: ") + problem.what());
  return 99;
}
