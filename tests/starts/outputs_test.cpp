// Medusa's log, report and timeline harm neither the program nor any other file.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {
namespace {

using ::testing::StartsWith;

void break_standard_error(const program& engine) {
  std::array<int, 2> ends{};
  MUST(pipe2(ends.data(), O_NONBLOCK));
  if (engine.is("no reader")) close(ends[0]);
  while (engine.is("full") && write(ends[1], "unread..", 8) > 0) {
  }
  MUST(fcntl(ends[1], F_SETFL, 0));
  dup2(ends[1], STDERR_FILENO);
  if (engine.is("closed")) close(STDERR_FILENO);
}

TEST(standard_error, may_be_closed_or_full_or_have_no_reader) {
  scenario starts([](program& engine) {
    engine.start();
    add_plain_stage(engine);
    if (!engine.is("")) break_standard_error(engine);
    errno = EDOM;
    MUST(medusa_ready());
    MUST_HOLD(errno == EDOM);
    sigset_t blocked;
    pthread_sigmask(SIG_SETMASK, nullptr, &blocked);
    MUST_HOLD(sigismember(&blocked, SIGPIPE) == 0 && std::signal(SIGPIPE, SIG_DFL) == SIG_DFL);
  });
  starts.expect_captured();
  for (const char* variant : {"closed", "full", "no reader"}) starts.expect_stages("restored", variant);
}

// The program prints what its file holds in the end.
TEST(standard_error, a_file_that_takes_its_number_gets_no_line_unless_it_is_meant_as_the_log) {
  scenario starts([](program& engine) {
    const char* const path = std::getenv("DATA");
    if (path == nullptr) _exit(1);
    const int flags = O_WRONLY | O_CREAT | O_TRUNC | (engine.is("appended log") ? O_APPEND : 0) |
                      (engine.is("closed on exec") ? O_CLOEXEC | O_APPEND : 0);
    if (!engine.is("") && !engine.is("duplicated log")) close(STDERR_FILENO);
    const int number = open(path, flags, 0600);
    if (engine.is("duplicated log")) dup2(number, STDERR_FILENO);
    engine.start();
    add_plain_stage(engine);
    MUST(medusa_ready());
    engine.print("holds <" + read_file(path).substr(0, 16) + '>');
  });
  starts.changes["DATA"] = starts.folder / "data";
  starts.expect_captured();
  for (const char* variant : {"plain", "closed on exec"}) starts.expect_stages("restored", variant);
  for (const char* variant : {"appended log", "duplicated log"})
    EXPECT_THAT(starts.restore(variant).results, HasSubstr("holds <medusa: restored>")) << variant;

  starts.changes["MEDUSA_TEST_VARIANT"] = "plain";
  const command through_script{starts.medusa, "run", starts.archive, "--", "sh", "-c", "\"$@\"; true", "sh"};
  EXPECT_THAT(run(through_script + starts.engine, starts.changes).out, HasSubstr("holds <>"));

  // If it was closed from the beginning, even a file that looks like a log is not one.
  starts.changes["MEDUSA_TEST_VARIANT"] = "appended log";
  const command closing{"sh", "-c", "exec \"$@\" 2>&-", "sh", starts.medusa, "run", starts.archive, "--"};
  EXPECT_THAT(run(closing + starts.engine, starts.changes).out, HasSubstr("holds <>"));
}

// The launcher and its worker have one name, as Python's do. A plain fork is still the launcher.
TEST(standard_error, a_launcher_may_give_its_worker_a_file) {
  scenario starts([](program& engine) {
    const char* const path = std::getenv("DATA");
    if (engine.is("launcher") || engine.is("daemon")) {
      if (const pid_t child = fork(); child != 0) {
        MUST_HOLD(waitpid(child, nullptr, 0) == child);
        return engine.print("holds <" + read_file(path).substr(0, 16) + '>');
      }
      close(STDERR_FILENO);
      MUST_HOLD(open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600) == STDERR_FILENO);
    }
    if (engine.is("launcher")) {
      setenv("MEDUSA_TEST_VARIANT", "", 1);
      execl(program_invocation_name, program_invocation_name, "--gtest_filter=*.a_launcher_may_give_*",
            nullptr);
    }
    if (engine.is("not inheritable")) MUST(fcntl(STDERR_FILENO, F_SETFD, FD_CLOEXEC));
    engine.start();
    MUST(medusa_set_config("arguments", "do not count"));
    add_plain_stage(engine);
  });
  starts.changes["DATA"] = starts.folder / "data";
  starts.expect_captured();
  EXPECT_THAT(starts.restore("launcher").results, HasSubstr("holds <medusa: restored>"));
  EXPECT_THAT(starts.restore("daemon").results, HasSubstr("holds <>"));
  EXPECT_THAT(starts.restore("not inheritable").err, HasSubstr("medusa: restored"));
}

TEST(standard_streams, medusas_own_files_do_not_take_their_numbers) {
  scenario starts([](program& engine) {
    engine.start();
    close(STDIN_FILENO);
    MUST(medusa_set_config("first", "call"));  // it opens the timeline
    engine.stage("nothing", [] {});            // it opens the archive, or the journal
    // A thread of Medusa's may be between opening a file and moving it.
    for (int tries = 0; fcntl(STDIN_FILENO, F_GETFD) >= 0; ++tries) {
      MUST_HOLD(tries < 1000);
      usleep(1000);
    }
    MUST_HOLD(open("/dev/null", O_RDONLY) >= 0);
    add_plain_stage(engine);
  });
  starts.expect_captured();
  starts.options = {"--timeline", starts.folder / "timeline"};
  starts.expect_stages("restored,restored");
}

void plain_engine(program& engine) {
  engine.start();
  add_plain_stage(engine);
  if (engine.is("limited")) {
    const rlimit nothing{0, 0};
    MUST(setrlimit(RLIMIT_FSIZE, &nothing));
  }
  MUST(medusa_ready());
  if (engine.is("limited")) _exit(0);
  engine.print("the end");
}

outcome start_with(const scenario& starts, const command& options, const char* variant = "") {
  return run(command{starts.medusa, "run", starts.archive} + options + command{"--"} + starts.engine,
             {{"MEDUSA_TEST_VARIANT", variant}, {"GTEST_OUTPUT", std::nullopt}});
}

TEST(report_and_timeline, replace_only_their_own_kind_of_file) {
  scenario starts(plain_engine);
  starts.expect_captured();
  const std::string report = starts.folder / "report";
  const std::string timeline = starts.folder / "timeline";
  for (int again = 0; again < 2; ++again) {
    const outcome result = start_with(starts, {"--report", report, "--timeline", timeline});
    EXPECT_THAT(result.err, ::testing::MatchesRegex("medusa: restored 1 of 1[^\n]*\n"));
  }

  const std::string other = starts.folder / "other";
  const auto expect_kept = [&](const char* flag, const std::string& path) {
    const std::string before = read_file(path);
    const outcome result = start_with(starts, {flag, path});
    EXPECT_EQ(result.status, 0) << result;
    EXPECT_THAT(result.err, HasSubstr("is left as it is")) << flag << ' ' << before;
    EXPECT_THAT(result.err, HasSubstr("restored 1 of 1"));
    EXPECT_EQ(read_file(path), before) << flag;
  };
  for (const char* flag : {"--report", "--timeline"}) {
    expect_kept(flag, starts.archive);
    for (const char* contents :
         {"yesterday's log\n", "[\n1\n]\n", R"({"format": 1, "ranks": [], "more": 2})",
          R"({"format": "csv", "ranks": []})", R"({"format": 1, "ranks": ["captain"]})"}) {
      write_file(other, contents);
      expect_kept(flag, other);
    }
  }
  expect_kept("--report", timeline);
  expect_kept("--timeline", report);
  write_file(other, read_file(report) + "and then a log\n");
  expect_kept("--report", other);

  write_file(other, read_file(report).substr(0, 100));
  EXPECT_THAT(start_with(starts, {"--report", other}).err, Not(HasSubstr("not written")));
  EXPECT_THAT(read_file(other), HasSubstr("\"restored\""));

  const std::string both = starts.folder / "both";
  EXPECT_THAT(start_with(starts, {"--report", both, "--timeline", both}).err, HasSubstr("not written"));
  EXPECT_THAT(read_file(both), StartsWith("[\n"));
}

TEST(report_and_timeline, leave_the_programs_output_whole) {
  scenario starts(plain_engine);
  starts.expect_captured();
  const outcome reported = start_with(starts, {"--report", "/dev/stdout"});
  EXPECT_THAT(reported.out, HasSubstr("result 0: plain"));
  EXPECT_THAT(reported.out, ::testing::ContainsRegex("\"outcome\": \"restored\".*result 0: the end"));
  const outcome timed = start_with(starts, {"--timeline", "/dev/stdout"});
  EXPECT_THAT(timed.err, HasSubstr("there will be no timeline"));
  EXPECT_THAT(timed.out, Not(HasSubstr("thread_name")));
}

TEST(report_and_timeline, a_limit_on_file_sizes_does_not_kill_the_program) {
  scenario starts(plain_engine);
  starts.expect_captured();
  const command options{"--report", starts.folder / "report", "--timeline", starts.folder / "timeline"};
  EXPECT_EQ(start_with(starts, options, "limited").status, 0);
}

}  // namespace
}  // namespace medusa::testing
