// `medusa capture`, against journals that scripted_engine makes up.
#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <csignal>
#include <list>
#include <sstream>

#include "serialization/archive.hpp"
#include "support/file.hpp"
#include "tests/cli/fixture.hpp"
#include "tests/serialization/samples.hpp"

namespace medusa::testing {
namespace {

namespace fs = std::filesystem;
using names = std::vector<std::string>;

// The numbers of the lines "<label> <number>".
std::vector<pid_t> printed_ids(const std::string& text, const std::string& label = "pid") {
  std::vector<pid_t> ids;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    if (word == label) words >> ids.emplace_back();
  }
  return ids;
}

bool has_ended(pid_t id) {
  try {
    return read_whole_file(fmt::format("/proc/{}/stat", id)).find(") Z ") != std::string::npos;
  } catch (const error&) {
    return true;
  }
}

// While this is bound and does not listen, no other program has the port, and connections to it are refused.
struct reserved_port {
  reserved_port() {
    const int on = 1;
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    setsockopt(holder.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    EXPECT_EQ(bind(holder.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
    getsockname(holder.get(), reinterpret_cast<sockaddr*>(&address), &size);
    number = std::to_string(ntohs(address.sin_port));
    url = "http://127.0.0.1:" + number + "/health?x=1";
  }

  descriptor holder{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  std::string number;
  std::string url;
};

class capture : public command_test {
 protected:
  void TearDown() override { EXPECT_EQ(names_in(temporary), names{}); }

  [[nodiscard]] outcome capture_of(const command& steps, const command& flags = {}) const {
    return medusa(command{"capture", "-o", path} + flags + scripted(steps));
  }

  // A capture that fails, and leaves the archive that was there.
  void expect_failure(const command& steps, const names& words, const command& flags = {}) const {
    write_file(path, "the old one");
    EXPECT_TRUE(fails(capture_of(steps, flags), words));
    EXPECT_EQ(read_file(path), "the old one");
    EXPECT_EQ(names_in(output), names{"a.medusa"});
  }

  [[nodiscard]] command hanging() const {
    return command{program, "capture", "-o", path} +
           scripted({"stage=s", "daemon", "pid", "parent", "say=up", "hang"});
  }

  void expect_nothing_left(const std::string& printed) const {
    ASSERT_EQ(printed_ids(printed).size(), 2U) << printed;
    for (const pid_t id : printed_ids(printed)) EXPECT_TRUE(eventually([&] { return has_ended(id); }));
    EXPECT_TRUE(eventually([&] { return fs::is_empty(temporary); }));
    EXPECT_EQ(names_in(output), names{});
  }
};

TEST_F(capture, records_checks_publishes_and_sums_up) {
  const outcome result = capture_of({"say=started", "stage=profile", "unsaved=callback", "stage=decode"});
  EXPECT_TRUE(succeeds(result, {"runs twice", "stage \"decode\" restores: 2 graphs, 24 nodes",
                                "stage \"callback\" always runs: node 3 calls the host",
                                "time saved: 4.0 s: these stages took 5.0 s to run and 1.0 s to restore"}));
  EXPECT_EQ(result.out, "started\nstarted\n");
  EXPECT_EQ(names_in(output), names{"a.medusa"});
  check_archive(path);
  const archive written(path);
  EXPECT_EQ(written.index().machine, sample_machine());
  EXPECT_EQ(get_layout(written, written.index().ranks.at(0).layout).placements.size(), 2U);
}

TEST_F(capture, numbers_its_starts_and_folds_like_stages_as_inspect_does) {
  command steps{"stage=profile"};
  for (int size = 1; size <= 200; ++size)
    steps = steps + command{fmt::format("stage=full/{0}x{0}", size), fmt::format("unsaved=warm-up/{}", size)};
  const outcome result = capture_of(steps);
  const names folded{R"(200 stages "full/NxN" restore: 400 graphs, 4800 nodes)",
                     R"(200 stages "warm-up/N" always run. The first, "warm-up/1", always runs: node 3)",
                     R"(stage "profile" restores)"};
  EXPECT_TRUE(succeeds(result, folded + names{"start 1 of 2, recording", "start 2 of 2, checking"}));
  EXPECT_LE(occurrences(result.err.substr(result.err.find("medusa: wrote")), "\n"), 24U) << result;
  const outcome shown = medusa({"inspect", path});
  EXPECT_TRUE(succeeds(shown, folded));
  EXPECT_EQ(occurrences(shown.out, "\"full/"), 1U);
  EXPECT_EQ(occurrences(medusa({"inspect", path, "--all"}).out, " restores: "), 201U);
  EXPECT_EQ(occurrences(medusa({"inspect", path, "--json"}).out, R"("name": "warm-up/)"), 200U);
}

TEST_F(capture, no_check_starts_once_and_emulated_times_say_so) {
  const outcome result = capture_of({"say=started", "gpu=An emulated GPU", "stage=s"}, {"--no-check"});
  EXPECT_TRUE(succeeds(result, {"time saved: up to 2.5 s (emulated)"}));
  EXPECT_EQ(result.out, "started\n");
}

TEST_F(capture, takes_its_flags_from_variables_and_hides_those_of_run) {
  const outcome result =
      medusa(command{"capture"} + scripted({"stage=s", "env=MEDUSA_ARCHIVE", "env=MEDUSA_DISABLE",
                                            "env=MEDUSA_STRICT", "env=MEDUSA_REPORT"}),
             {{"MEDUSA_OUTPUT", path},
              {"MEDUSA_NO_CHECK", "1"},
              {"MEDUSA_ARCHIVE", "x"},
              {"MEDUSA_DISABLE", "1"},
              {"MEDUSA_STRICT", "1"},
              {"MEDUSA_REPORT", "x"}});
  EXPECT_TRUE(succeeds(result));
  EXPECT_EQ(occurrences(result.out, " is not set\n"), 4U) << result;
  check_archive(path);
}

TEST_F(capture, both_starts_read_all_of_an_input_file) {
  write_file(folder / "input", "a prompt");
  const outcome result =
      run(command{"sh", "-c", R"(exec "$@" <"$0")", folder / "input", program, "capture", "-o", path} +
              scripted({"input", "stage=s"}),
          usual);
  EXPECT_EQ(result.out, "read a prompt\nread a prompt\n") << result;
}

TEST_F(capture, works_with_its_standard_streams_closed) {
  EXPECT_TRUE(
      succeeds(run(command{"sh", "-c", R"(exec "$@" <&- >&- 2>&-)", "sh", program, "capture", "-o", path} +
                       scripted({"stage=s", "input"}),
                   usual)));
  check_archive(path);
}

TEST_F(capture, memory_held_counts_for_all_the_stages_before_it) {
  ASSERT_TRUE(succeeds(capture_of({"held=900", "stage=a", "held=70", "stage=b", "held=20", "stage=c",
                                   "held=50", "stage=d", "held=10", "ready", "held=800"})));
  const archive written(path);
  std::vector<std::uint64_t> held;
  for (const stage_entry& stage : written.index().ranks[0].stages) held.push_back(stage.memory.held_later);
  EXPECT_EQ(held, (std::vector<std::uint64_t>{70, 50, 50, 10}));
}

TEST_F(capture, what_follows_ready_is_dropped) {
  ASSERT_TRUE(succeeds(
      capture_of({"stage=a", "ready", "1:stage=late", "2:outcome=late/miss", "fail=too late", "exit=3"})));
  EXPECT_EQ(archive(path).index().ranks[0].stages.size(), 1U);
}

TEST_F(capture, a_failure_names_its_cause_and_leaves_the_old_archive) {
  expect_failure({"process=0/1"}, {"no stage ended"});
  expect_failure({"unsaved=s"}, {"node 3 calls the host", "nothing usable"});
  expect_failure({"stage=s", "exit=3"}, {"exited with status 3 while recording"});
  expect_failure({"stage=s", "2:signal=9"}, {"killed by signal 9", "while checking"});
  expect_failure({"process=1/2", "stage=s", "fail=the range is taken", "hang"},
                 {"rank 1: the range is taken"});
  expect_failure({"stage=s", "scribble=100"}, {"is damaged"});
  expect_failure({"stage=s", "scribble=10"}, {"writing its journal"});
  expect_failure({"1:stage=s", "2:outcome=s/miss"},
                 {"stage \"s\" did not restore", "buffer_moved", "it moved"});
  expect_failure({"stage=s", "1:stage=t"}, {"did not get to the end of stage \"t\""});
  expect_failure({"1:stage=s", "2:stage=t"}, {"did not get to the end of stage \"s\""});
  expect_failure({"1:stage=s"}, {"did not get to the end of stage \"s\""});
  expect_failure({"1:stage=s", "2:outcome=s/always_runs"}, {"always runs on another rank", "nothing usable"});
  expect_failure({"stage=s", "hang"}, {"not ready after 0.3 s", "waiting for medusa_ready"},
                 {"--timeout", "0.3"});
  EXPECT_TRUE(fails(medusa({"capture", "-o", path, "--", folder / "none"}), {"cannot run", "No such file"}));
}

TEST_F(capture, a_bad_destination_is_found_before_the_command_starts) {
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  for (const auto& [target, words] :
       {std::pair{folder / "none/a", "No such file"}, {folder / "pipe", "not a regular file"}}) {
    const outcome result = medusa(command{"capture", "-o", target} + scripted({"say=started"}));
    EXPECT_TRUE(fails(result, {words}));
    EXPECT_EQ(result.out, "");
  }
  EXPECT_TRUE(fails(medusa(command{"capture", "-o", path} + scripted({}), {{"TMPDIR", folder / "none"}}),
                    {"TMPDIR"}));
}

TEST_F(capture, a_link_stays_a_link) {
  write_file(folder / "real", "old");
  fs::create_symlink(folder / "real", path);
  ASSERT_TRUE(succeeds(capture_of({"stage=s"})));
  EXPECT_TRUE(fs::is_symlink(path));
  check_archive(folder / "real");
}

TEST_F(capture, a_folder_gets_one_file_for_each_kind_of_machine) {
  const std::string fleet = output + "/new/fleet";
  ASSERT_TRUE(succeeds(medusa(command{"capture", "-o", fleet + "/"} + scripted({"gpu=A", "stage=s"}))));
  for (const char* gpu : {"gpu=B", "gpu=A"}) {
    ASSERT_TRUE(succeeds(medusa(command{"capture", "-o", fleet} + scripted({gpu, "stage=s"}))));
  }
  const names files = names_in(fleet);
  ASSERT_EQ(files.size(), 2U);
  EXPECT_TRUE(files[0].starts_with("a-") && files[1].starts_with("b-")) << files[0] << ' ' << files[1];

  EXPECT_TRUE(succeeds(medusa(command{"verify", fleet} + scripted({"gpu=B", "stage=s"})),
                       {files[1] + " matches the command: 2 graphs, 24 nodes"}));
  EXPECT_TRUE(
      fails(medusa(command{"verify", fleet} + scripted({"gpu=C", "stage=s"})), {"has no archive for \"C\""}));
}

TEST_F(capture, a_host_keeps_its_own_ranks_and_a_stage_that_one_cannot_save_always_runs) {
  const outcome result = capture_of({"process=3/4", "stage=a", "unsaved=b", "process=2/4", "stage=a",
                                     "1:stage=b", "2:outcome=b/always_runs"});
  ASSERT_TRUE(
      succeeds(result, {"2 of 4 ranks", "\"a\" restores: 4 graphs", "\"b\" always runs: on rank 3, node 3"}));
  const archive written(path);
  ASSERT_EQ(written.index().ranks.size(), 2U);
  EXPECT_EQ(written.index().ranks[0].rank, 2U);
  EXPECT_EQ(written.index().ranks[0].stages[0].record, written.index().ranks[1].stages[0].record);
}

TEST_F(capture, waits_for_every_rank_to_be_ready) {
  expect_failure({"process=0/2", "stage=s", "process=1/2", "stage=s", "ready", "hang"}, {"not ready"},
                 {"--timeout", "0.5"});
  EXPECT_TRUE(succeeds(
      capture_of({"process=0/2", "stage=s", "process=1/2", "stage=s", "ready", "first-ready", "hang"})));
}

TEST_F(capture, names_the_rank_that_has_ended_or_fallen_behind) {
  const command two_ranks{"process=0/2", "stage=s", "process=1/2"};
  expect_failure(two_ranks + command{"hang"}, {"not ready", "rank 1 is behind"}, {"--timeout", "0.5"});
  usual["MEDUSA_PEER_TIMEOUT"] = "1";
  expect_failure(two_ranks + command{"process-ends", "hang"}, {"rank 1 ended before it was ready"});
}

TEST_F(capture, of_replicas_it_keeps_one_and_refuses_those_that_differ) {
  ASSERT_TRUE(succeeds(capture_of({"process=0/1", "stage=a", "job=2", "process=0/1", "stage=a", "stage=b"})));
  const index_record index = archive(path).index();
  ASSERT_EQ(index.ranks.size(), 1U);
  EXPECT_EQ(index.ranks[0].stages.size(), 2U);

  expect_failure({"stage=a", "job=2", "process=0/1", "stage=b"}, {"both rank 0 of 1", "their stages"});
  expect_failure({"stage=a", "config=other", "process=0/1", "stage=a"}, {"both rank 0 of 1", "their config"});
  expect_failure({"stage=a", "gpu=Other", "process=0/1", "stage=a"}, {"one kind of machine", "\"Other\""});
  expect_failure({"stage=a", "process=1/2", "stage=a"}, {"different world sizes, 1 and 2"});
  expect_failure({"process=0/2", "stage=a", "job=2", "process=1/2", "stage=a"}, {"different jobs"});
  expect_failure({"stage=a", "process=0/1", "1:stage=a", "2:outcome=a/miss"}, {"did not restore"});
}

TEST_F(capture, warns_once_of_each_thing) {
  const outcome result = capture_of({"stage=s", "warn=a race\x1b[2J", "warn=a race\x1b[2J"});
  EXPECT_TRUE(succeeds(result, {"warning: a race\\x1b[2J"}));
  EXPECT_EQ(occurrences(result.err, "warning:"), 1U) << result;
}

TEST_F(capture, with_a_ready_url_it_waits_for_2xx) {
  const reserved_port port;
  ASSERT_TRUE(succeeds(capture_of({"stage=s", "serve=" + port.number}, {"--ready-url", port.url}),
                       {"\"warm-up\" restores"}));
  expect_failure({"stage=s", "ready", "hang"}, {"Connection refused"},
                 {"--ready-url", port.url, "--timeout", "0.5"});
}

TEST_F(capture, a_url_that_answers_beforehand_is_another_server) {
  const reserved_port port;
  const temporary_folder journals;
  const process other({built("libexec/tests/scripted_engine"), "serve=" + port.number},
                      {{"MEDUSA_JOURNAL", journals.path()}});
  other.wait_for_output("listening");
  for (int i = 0; i < 2; ++i) (void)capture_of({"exit=1"}, {"--ready-url", port.url});  // takes its 503s
  expect_failure({"stage=s"}, {"answers before the command has started"}, {"--ready-url", port.url});
}

TEST_F(capture, stops_the_whole_tree_even_a_daemon_that_ignores_sigterm) {
  const outcome result = capture_of({"daemon", "1:daemon=stubborn", "pid", "stage=s", "ready", "hang"});
  EXPECT_TRUE(succeeds(result));
  EXPECT_EQ(printed_ids(result.out).size(), 5U);
  for (const pid_t id : printed_ids(result.out)) EXPECT_TRUE(has_ended(id));
}

TEST_F(capture, spares_a_child_that_it_inherited) {
  const outcome result = run(
      command{"sh", "-c", R"(sleep 300 & echo "pid $!"; exec "$@")", "sh", program, "capture", "-o", path} +
          scripted({"stage=s"}),
      usual);
  EXPECT_TRUE(succeeds(result));
  const pid_t child = printed_ids(result.out).at(0);
  ASSERT_FALSE(has_ended(child));
  kill(child, SIGKILL);
}

TEST_F(capture, a_signal_to_its_group_leaves_nothing) {
  // A shell's background job would pass on an order to ignore SIGINT.
  std::signal(SIGINT, SIG_DFL);
  for (const int number : {SIGINT, SIGTERM, SIGKILL}) {
    process running(hanging(), usual);
    running.wait_for_output("up\n");
    kill(-running.id(), number);
    const outcome result = running.wait();
    EXPECT_EQ(result.status, 128 + number) << result;
    expect_nothing_left(result.out);
  }
}

TEST_F(capture, killing_its_working_process_leaves_nothing) {
  process running(hanging(), usual);
  running.wait_for_output("up\n");
  kill(printed_ids(running.out(), "parent").at(0), SIGKILL);
  const outcome result = running.wait();
  EXPECT_TRUE(fails(result, {"killed by signal 9"}));
  expect_nothing_left(result.out);
}

TEST_F(capture, with_eight_captures_on_one_path_a_reader_always_finds_one_whole_archive_or_none) {
  std::list<process> captures;
  for (int i = 0; i < 8; ++i) {
    const std::string stage = fmt::format("stage={}", i);
    captures.emplace_back(command{program, "capture", "-o", path} + scripted({stage, stage + "b"}), usual);
  }
  bool has_appeared = false;
  const auto read = [&] {
    has_appeared = has_appeared || fs::exists(path);
    if (!has_appeared) return;
    check_archive(path);
    const std::vector<stage_entry> stages = archive(path).index().ranks.at(0).stages;
    EXPECT_EQ(stages.at(0).name + "b", stages.at(1).name);
  };
  for (process& each : captures) {
    while (!has_ended(each.id())) read();
    EXPECT_TRUE(succeeds(each.wait()));
  }
  read();
  EXPECT_EQ(names_in(output), names{"a.medusa"});
}

}  // namespace
}  // namespace medusa::testing
