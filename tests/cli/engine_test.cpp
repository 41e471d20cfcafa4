// The commands with libmedusa.so and a program that calls the driver.
#include "serialization/archive.hpp"
#include "tests/cli/fixture.hpp"
#include "tests/serialization/samples.hpp"

namespace medusa::testing {
namespace {

namespace fs = std::filesystem;

class real_engine : public command_test {
 protected:
  command engine{"--", built("libexec/tests/tiny_engine")};
  command capture = command{"capture", "-o", path} + engine;
};

TEST_F(real_engine, is_captured_as_a_server_and_then_restores) {
  const outcome captured = medusa(capture, {{"SERVE", "1"}});
  ASSERT_TRUE(
      succeeds(captured, {"captured 42", "restored 42", "stage \"graphs\" restores: 1 graph, 2 nodes"}));
  EXPECT_EQ(occurrences(captured.err, "warning"), 0U) << captured;
  EXPECT_EQ(occurrences(captured.err, "(emulated): these stages"), on_emulator() ? 1U : 0U) << captured;
  EXPECT_TRUE(succeeds(medusa(command{"run", path, "--strict", "--report", folder / "report"} + engine),
                       {"restored 42"}));
  EXPECT_GT(occurrences(read_file(folder / "report"), "\"restored\""), 0U);
  EXPECT_TRUE(succeeds(medusa({"inspect", path, "--dot", "add"}), {"n0 -> n1", "add\\ngrid 1x1x1"}));
}

TEST_F(real_engine, starts_normally_without_an_archive_unless_that_is_forbidden) {
  EXPECT_TRUE(succeeds(medusa(command{"run", path} + engine), {"captured 42", "a.medusa"}));
  EXPECT_TRUE(fails(medusa(command{"run", path, "--strict"} + engine), {"a.medusa"}, 70));
}

TEST_F(real_engine, restores_from_a_read_only_folder_for_a_fleet) {
  write_archive(output + "/another.medusa");
  ASSERT_TRUE(succeeds(medusa(command{"capture", "-o", output} + engine)));
  const std::vector<std::string> before = names_in(output);
  fs::permissions(output, static_cast<fs::perms>(0555));
  EXPECT_TRUE(succeeds(medusa(command{"run", output} + engine), {"restored 42"}));
  EXPECT_EQ(names_in(output), before);
  fs::permissions(output, fs::perms::owner_all);
}

TEST_F(real_engine, verify_sees_through_moved_buffers_and_finds_a_changed_argument) {
  const outcome captured = medusa(capture);
  ASSERT_TRUE(succeeds(captured));
  const outcome moved = medusa(command{"verify", path} + engine, {{"EXTRA_BYTES", "4096"}});
  EXPECT_TRUE(succeeds(moved, {"matches the command: 1 graph, 2 nodes"}));
  EXPECT_EQ(occurrences(moved.out, captured.out.substr(0, captured.out.find('\n'))), 0U)
      << "the buffer did not move";
  EXPECT_TRUE(
      fails(medusa(command{"verify", path} + engine, {{"ADDEND", "3"}}),
            {R"(graph "add": node 1 (kernel "add"): parameter 1 is 0x2 in the archive, and 0x3 now)"}));
  EXPECT_TRUE(fs::is_empty(temporary));
}

struct fault {
  const char* kind;
  bool has_tmpfile;
};

std::ostream& operator<<(std::ostream& stream, const fault& each) { return stream << each.kind; }

class at_every_write : public real_engine, public ::testing::WithParamInterface<fault> {};

TEST_P(at_every_write, the_path_holds_the_old_archive_or_all_of_the_new_one) {
  const temporary_folder elsewhere;
  const std::string counter = elsewhere / "counter";
  const std::string kind = GetParam().kind;
  const auto capture_with_fault_at = [&](std::size_t change) {
    fs::remove(counter);
    return medusa(capture,
                  {{"LD_PRELOAD", built("libexec/tests/libdisk_faults.so")},
                   {"FAULT_FOLDER", folder.path()},
                   {"FAULT_COUNTER", counter},
                   {"FAULT_AT", std::to_string(change)},
                   {"FAULT", kind},
                   {"FAULT_NO_TMPFILE", GetParam().has_tmpfile ? std::nullopt : std::optional("1")}});
  };
  ASSERT_TRUE(succeeds(capture_with_fault_at(1'000'000)));
  const std::size_t changes = fs::file_size(counter);
  ASSERT_GT(changes, 30U);
  write_archive(elsewhere / "old");
  const std::string old = read_file(elsewhere / "old");

  std::size_t replaced = 0;
  for (std::size_t change = 1; change <= changes; ++change) {
    for (const std::string& emptied : {output, temporary}) {
      fs::remove_all(emptied);
      fs::create_directory(emptied);
    }
    write_file(path, old);
    const outcome result = capture_with_fault_at(change);
    SCOPED_TRACE(::testing::Message() << "change " << change << " of " << changes << ": " << result);
    if (read_file(path) == old) {
      EXPECT_NE(result.status, 0);
    } else {
      ++replaced;
      EXPECT_TRUE(succeeds(medusa(command{"run", path, "--strict"} + engine), {"restored 42"}));
    }
    EXPECT_EQ(archives_in(output), std::vector{path});
    if (kind == "kill-all") continue;  // no process is left to tidy up
    EXPECT_TRUE(fs::is_empty(temporary));
    if (kind == "kill") continue;
    EXPECT_EQ(names_in(output).size(), 1U);
    EXPECT_TRUE(result.status == 0 ||
                occurrences(result.err, "No space left") + occurrences(result.err, "disk full") > 0);
  }
  // The folder is flushed after the rename. And one failure of O_TMPFILE, in the trial or for real, is got
  // round. So is a lost milestone, of which each start opens and writes three.
  EXPECT_GE(replaced, 1U);
  EXPECT_LE(replaced, 3U + 2 * 2 * 3);
}

INSTANTIATE_TEST_SUITE_P(faults, at_every_write,
                         ::testing::Values(fault{"full", true}, fault{"once", true}, fault{"once", false},
                                           fault{"kill", true}, fault{"kill-all", false}));

}  // namespace
}  // namespace medusa::testing
