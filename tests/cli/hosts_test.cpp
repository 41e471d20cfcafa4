// Captures on several hosts, and the choice among their archives. Each `medusa capture` stands for a host.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <list>
#include <set>

#include "restore/archive/archive_choice.hpp"
#include "restore/archive/likeness.hpp"
#include "restore/reporting/miss.hpp"
#include "serialization/archive_folder.hpp"
#include "tests/cli/fixture.hpp"
#include "tests/serialization/samples.hpp"

namespace medusa::testing {
namespace {

namespace fs = std::filesystem;
using ids = std::set<std::uint64_t>;

struct host {
  command steps;
  command flags;
  command arguments;
};

// The steps of a host that has these ranks of a job of four. The scripted engine's job is its capture id.
command ranks_of(int job, const std::vector<int>& ranks) {
  command steps{fmt::format("job={}", job)};
  for (const int rank : ranks) steps = steps + command{fmt::format("process={}/4", rank), "stage=s"};
  return steps;
}

class hosts : public command_test {
 protected:
  hosts() { usual["NOTES"] = folder / "notes"; }

  std::vector<outcome> capture_on(const std::vector<host>& all, const std::string& target) const {
    std::list<process> running;
    for (const host& one : all) {
      environment variables = usual;
      variables["STEPS"] = fmt::format("{}", fmt::join(one.steps, "\n"));
      running.emplace_back(command{program, "capture", "-o", target} + one.flags + scripted(one.arguments),
                           variables);
    }
    std::vector<outcome> outcomes;
    outcomes.reserve(all.size());
    for (process& one : running) outcomes.push_back(one.wait());
    return outcomes;
  }

  void expect_captured(const std::vector<host>& all) const {
    for (const outcome& result : capture_on(all, output)) EXPECT_TRUE(succeeds(result));
  }

  // A step that waits until a host with such a name has joined the capture.
  [[nodiscard]] std::string await(const std::string& name) const {
    return fmt::format("await={}/.medusa-capture-*/{}.joined", output, name);
  }

  // The captures that the four ranks of a start would restore from.
  [[nodiscard]] ids chosen_captures() const {
    ids found;
    for (std::uint32_t rank = 0; rank < 4; ++rank) {
      found.insert(
          choose_rank(choose_archive(output, sample_machine(), rank, 4)->index(), rank, 4).capture_id);
      found.insert(choose_rank(any_archive(output, rank, 4)->index(), rank, 4).capture_id);
    }
    return found;
  }
};

TEST_F(hosts, a_recapture_replaces_all_of_the_earlier_one_however_the_ranks_are_split) {
  expect_captured({{ranks_of(9, {0, 1})}, {ranks_of(9, {2, 3})}});
  EXPECT_EQ(names_in(output).size(), 2U);
  EXPECT_EQ(chosen_captures(), ids{9});
  expect_captured({{ranks_of(8, {0})}, {ranks_of(8, {1, 3})}, {ranks_of(8, {2})}});
  EXPECT_EQ(names_in(output).size(), 3U);
  EXPECT_EQ(chosen_captures(), ids{8});
  expect_captured({{ranks_of(7, {0, 1, 2, 3})}});
  EXPECT_EQ(names_in(output).size(), 1U);
  expect_captured({{ranks_of(6, {0, 1, 2})}, {ranks_of(6, {3})}});
  EXPECT_EQ(names_in(output).size(), 2U);
  EXPECT_EQ(chosen_captures(), ids{6});

  // A job of another size has an archive of its own.
  expect_captured({{{"stage=s"}}});
  EXPECT_EQ(chosen_captures(), ids{6});
  EXPECT_TRUE(holds_rank(choose_archive(output, sample_machine(), 0, 1)->index(), 0, 1));

  EXPECT_TRUE(
      succeeds(medusa(command{"verify", output} + scripted(ranks_of(5, {3}))), {"rank-3.medusa matches"}));
  const outcome inspected = medusa({"inspect", output, "--rank", "3"});
  EXPECT_TRUE(succeeds(inspected, {"rank 3 of 4"}));
  EXPECT_EQ(occurrences(inspected.out, " of 4"), 1U);
}

TEST_F(hosts, keep_a_capture_for_each_model_and_choose_the_same_whatever_their_roles) {
  const auto capture_model = [&](int job, const std::string& model) {
    expect_captured({{ranks_of(job, {0, 1}), {}, {model, "--node-rank=0", "--port=80"}},
                     {ranks_of(job, {2, 3}), {}, {model, "--node-rank=1", "--headless"}}});
  };
  const auto chosen_for = [&](const command& arguments) {
    const std::string shown =
        medusa(command{"run", output} + scripted(arguments), {{"STEPS", "env=MEDUSA_ARCHIVE_ORDER"}}).out;
    const std::size_t first = shown.find('=') + 1;
    setenv("MEDUSA_ARCHIVE_ORDER", shown.substr(first, shown.size() - first - 1).c_str(), 1);
    const ids found = chosen_captures();
    unsetenv("MEDUSA_ARCHIVE_ORDER");
    return found;
  };
  capture_model(1, "config=llama");
  capture_model(2, "config=qwen");
  EXPECT_EQ(names_in(output).size(), 4U);
  EXPECT_EQ(chosen_for({"config=llama", "--node-rank=0", "--port=81"}), ids{1});
  EXPECT_EQ(chosen_for({"config=llama", "--node-rank=1", "--headless"}), ids{1});
  EXPECT_EQ(chosen_for({"config=qwen", "--headless", "--node-rank=1"}), ids{2});
  capture_model(3, "config=llama");
  EXPECT_EQ(names_in(output).size(), 4U);
  EXPECT_EQ(chosen_for({"config=llama"}), ids{3});
  EXPECT_EQ(chosen_for({"config=qwen"}), ids{2});
  EXPECT_TRUE(succeeds(medusa({"inspect", output}), {"config=qwen --node-rank=1 --headless", "2, 3 of 4"}));
}

TEST_F(hosts, a_capture_does_not_fit_if_another_host_would_choose_a_different_one) {
  const std::string local = folder / "local.medusa";
  ASSERT_TRUE(succeeds(
      medusa({"capture", "--emulate", "--no-check", "-o", local, "--", built("libexec/tests/tiny_engine")})));
  const auto capture_model = [&](int job, const std::string& model) {
    const command here{"machine-of=" + local};
    expect_captured(
        {{here + ranks_of(job, {0, 1}), {}, {model}}, {here + ranks_of(job, {2, 3}), {}, {"config=worker"}}});
  };
  const auto fits = [&](const std::string& model) {
    return medusa(command{"fits", "--emulate", output} + scripted({model}));
  };
  capture_model(1, "config=llama");
  EXPECT_TRUE(succeeds(fits("config=llama")));
  capture_model(2, "config=qwen");
  EXPECT_TRUE(succeeds(fits("config=qwen")));
  EXPECT_TRUE(fails(fits("config=llama"), {"the host of rank 2 would take", "without --if-missing"}));
  capture_model(3, "config=llama");
  EXPECT_TRUE(succeeds(fits("config=llama")));
}

TEST_F(hosts, an_archive_with_no_origin_stays_and_is_tried_before_another_models) {
  const std::string earlier = output + '/' + archive_name_for(sample_machine());
  write_archive(earlier);
  expect_captured({{ranks_of(1, {0, 1, 2, 3}), {}, {"config=llama"}}});
  const auto first_for = [&](const command& arguments) {
    std::vector<listed_archive> all = readable_archives(output);
    sort_by_likeness(all, {command{built("libexec/tests/scripted_engine")} + arguments});
    return all.front().file->path();
  };
  EXPECT_NE(first_for({"config=llama", "--verbose"}), earlier);
  EXPECT_EQ(first_for({"config=qwen"}), earlier);
  EXPECT_TRUE(fails(medusa(command{"fits", earlier} + scripted({})), {"an earlier release made it"}));
}

TEST_F(hosts, do_not_wait_for_each_others_lock) {
  // These have the same command, and meet before their first stage, as engines do.
  usual["MEDUSA_PEER_TIMEOUT"] = "3";
  const auto meeting = [&](const char* own, const char* other) {
    return command{"touch=" + (folder / own), "await=" + (folder / other)};
  };
  for (const outcome& result : capture_on({{meeting("a", "b") + ranks_of(1, {0, 1}), {"--if-missing"}},
                                           {meeting("b", "a") + ranks_of(1, {2, 3}), {"--if-missing"}}},
                                          output))
    EXPECT_TRUE(succeeds(result, {"wrote"}));
  EXPECT_EQ(chosen_captures(), ids{1});

  usual.erase("MEDUSA_PEER_TIMEOUT");
  for (const outcome& result :
       capture_on({{meeting("c", "d") + ranks_of(2, {0, 1}), {"--if-missing"}, {"--node-rank=0"}},
                   {meeting("d", "c") + ranks_of(2, {2, 3}), {"--if-missing"}, {"--node-rank=1"}}},
                  output)) {
    EXPECT_TRUE(succeeds(result, {"wrote"}));
    EXPECT_EQ(occurrences(result.err, "another capture"), 0U);
  }
  EXPECT_EQ(chosen_captures(), ids{2});
}

TEST_F(hosts, a_capture_that_lacks_a_host_leaves_the_complete_one_in_use) {
  expect_captured({{ranks_of(1, {0, 1})}, {ranks_of(1, {2, 3})}});
  EXPECT_TRUE(succeeds(capture_on({{ranks_of(2, {0, 1})}}, output).front(),
                       {"cannot wait for them", "does not yet hold the other 2 ranks"}));
  EXPECT_EQ(names_in(output).size(), 3U);
  EXPECT_EQ(chosen_captures(), ids{1});
  EXPECT_TRUE(succeeds(medusa({"verify", output}), {"the folder lacks 2 ranks"}));

  expect_captured({{ranks_of(3, {0, 1})}, {ranks_of(3, {2, 3})}});
  ASSERT_EQ(names_in(output).size(), 2U);
  write_file(output + '/' + names_in(output).back(), "damaged");
  EXPECT_TRUE(holds_rank(choose_archive(output, sample_machine(), 1, 4)->index(), 1, 4));
  EXPECT_THAT([&] { static_cast<void>(choose_archive(output, sample_machine(), 2, 4)); },
              ::testing::ThrowsMessage<miss>(::testing::HasSubstr("rank-2.medusa is not a Medusa archive")));
}

TEST_F(hosts, none_stops_until_all_are_done_and_none_starts_until_all_have_stopped) {
  const command begin{"defer-stop", "note=began"};
  // As in a real cluster, no rank begins before the head, whose first note makes the file.
  const command after_head = command{"await=" + (folder / "notes")} + begin;
  const command one_rank{"job=1", "process=0/2", "stage=s", "ready", "linger=0"};
  const command slow_rank{"job=1", "process=1/2", "stage=s", await("*+0"), "ready", "linger=150"};
  const char* probe = R"(until [ $(($(grep -c began "$NOTES") % 3)) = 0 ]; do sleep 0.01; done
                         sleep 0.1; echo probed >> "$NOTES")";
  expect_captured({{after_head + one_rank},
                   {after_head + slow_rank, {"--probe", probe}},
                   {begin + command{"linger=0"}, {"--no-ranks"}}});
  // Each of the four starts has these lines, where the last six come in any order.
  const std::string notes = read_file(folder / "notes");
  EXPECT_THAT(notes, ::testing::MatchesRegex("((began\n){3}probed\n((stopped|ended)\n){6}){4}"));
  EXPECT_EQ(names_in(output).size(), 2U);
}

TEST_F(hosts, a_head_also_follows_one_host_that_has_all_the_ranks) {
  const command worker{
      "await=" + (folder / "notes"), "job=1", "process=0/1", "stage=s", await("*+0"), "note=worker"};
  expect_captured(
      {{worker, {"--timeout", "20"}}, {{"note=head", "hang"}, {"--no-ranks", "--timeout", "20"}}});
  EXPECT_GE(occurrences(read_file(folder / "notes"), "worker"), 2U);
  EXPECT_EQ(names_in(output).size(), 1U);
}

TEST_F(hosts, a_follower_may_fail_once_its_ranks_are_ready) {
  expect_captured({{{"process=0/2", "stage=s", "sleep=100", "ready", "hang"}},
                   {{"process=1/2", "stage=s", "ready", "exit=3"}}});
}

TEST_F(hosts, a_failure_on_one_ends_the_others_and_names_it) {
  const std::vector<outcome> results = capture_on(
      {{ranks_of(1, {0, 1}) + command{"2:hang"}}, {ranks_of(1, {2, 3}) + command{"2:exit=3"}}}, output);
  EXPECT_TRUE(fails(results[0], {"the host of rank 2 has failed", "exited with status 3 while checking"}));
  EXPECT_TRUE(fails(results[1], {"exited with status 3 while checking"}));
  EXPECT_THAT(names_in(output), ::testing::IsEmpty());

  usual["MEDUSA_PEER_TIMEOUT"] = "1";
  const std::vector<outcome> stalled = capture_on(
      {{ranks_of(1, {0, 1}) + command{await("2+2")}}, {ranks_of(1, {2, 3}) + command{"hang"}}}, output);
  EXPECT_TRUE(fails(stalled[0], {"the host of rank 2 has not caught up"}));
  EXPECT_TRUE(fails(stalled[1], {"the host of rank 0 has failed"}));
}

TEST_F(hosts, that_would_write_the_same_file_or_take_other_steps_fail) {
  for (const outcome& result : capture_on({{ranks_of(1, {0, 1})}, {ranks_of(1, {2, 3})}}, path))
    EXPECT_TRUE(fails(result, {"writes to the same file", "Give -o a folder"}));
  for (const outcome& result :
       capture_on({{ranks_of(1, {0, 1}), {"--no-check"}}, {ranks_of(1, {2, 3})}}, output))
    EXPECT_TRUE(fails(result, {"the same options on every host"}));
  EXPECT_THAT(names_in(output), ::testing::IsEmpty());

  // These two do not see each other's marks, as on a volume that is slow to show new files.
  expect_captured({{ranks_of(1, {0, 1})}, {ranks_of(1, {2, 3})}});
  fs::rename(output + '/' + names_in(output).front(), path);
  EXPECT_TRUE(fails(capture_on({{ranks_of(1, {2, 3}), {"--no-check"}}}, path).front(),
                    {"the host of rank 0 has written its part"}));
}

TEST_F(hosts, no_ranks_must_be_true) {
  EXPECT_TRUE(fails(capture_on({{{"stage=s"}, {"--no-ranks"}}}, output).front(), {"despite --no-ranks"}));
  EXPECT_TRUE(fails(capture_on({{{}, {"--no-ranks"}}}, output).front(), {"no host with ranks"}));
  EXPECT_TRUE(fails(capture_on({{{}, {"--no-ranks", "--probe", "true"}}}, output).front(), {"exclude"}, 2));
  EXPECT_TRUE(fails(capture_on({{{}, {"--no-ranks", "--if-missing"}}}, output).front(), {"medusa fits"}, 2));
}

}  // namespace
}  // namespace medusa::testing
