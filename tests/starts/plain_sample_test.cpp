// The sample with no Medusa calls, which reaches the driver through the CUDA runtime.

#include <gmock/gmock.h>

#include "tests/support/process.hpp"

namespace medusa::testing {
namespace {

using ::testing::HasSubstr;

TEST(plain_sample, is_captured_inspected_verified_and_run) {
  const temporary_folder folder;
  const std::string medusa = built("bin/medusa");
  const std::string archive = folder / "plain.medusa";
  const command sample{built("bin/medusa-sample-plain"), "3"};
  const outcome normal = run(sample);
  if (normal.status == 127 && !on_emulator()) GTEST_SKIP() << normal.err;
  ASSERT_EQ(normal.status, 0) << normal;
  EXPECT_THAT(normal.out, HasSubstr("batch 3: "));

  // The second start waits for the background, so it runs and updates prepared graphs only.
  const outcome captured = run(command{medusa, "capture", "-o", archive, "--"} + sample);
  ASSERT_EQ(captured.status, 0) << captured;
  EXPECT_EQ(captured.out, normal.out + normal.out);
  EXPECT_THAT(captured.err, HasSubstr("the second start got 3 graphs prepared"));
  EXPECT_THAT(captured.err, HasSubstr("own host code"));

  EXPECT_THAT(run({medusa, "inspect", archive}).out,
              HasSubstr("graph \"3\": 20 nodes; uses 4 kernels of 1 module"));
  EXPECT_THAT(run(command{medusa, "verify", archive, "--"} + sample).out,
              HasSubstr("matches the command: 3 graphs, 60 nodes"));
  EXPECT_THAT(run({medusa, "verify", archive, "--", sample[0], "2"}).err,
              ::testing::AllOf(HasSubstr("the command makes its graphs"),
                               HasSubstr("the number of graphs is 3 in the archive, and 2 now")));

  const outcome restored = run(command{medusa, "run", archive, "--strict", "--"} + sample);
  EXPECT_EQ(restored.status, 0) << restored;
  EXPECT_EQ(restored.out, normal.out);
  EXPECT_THAT(restored.err, HasSubstr(" of 3 graphs and "));
}

TEST(plain_sample, is_told_once_of_a_missing_archive_which_ends_a_strict_start) {
  const temporary_folder folder;
  const command start{built("bin/medusa"), "run", folder / "none.medusa"};
  const command sample{"--", built("bin/medusa-sample-plain"), "3"};
  const outcome lenient = run(start + sample);
  if (lenient.status == 127 && !on_emulator()) GTEST_SKIP() << lenient.err;
  EXPECT_EQ(lenient.status, 0) << lenient;
  EXPECT_THAT(lenient.err, ::testing::MatchesRegex("medusa: graphs are instantiated as usual: [^\n]*\n"));
  const outcome strict = run(start + command{"--strict", "--report", folder / "report"} + sample);
  EXPECT_EQ(strict.status, 70) << strict;
  EXPECT_THAT(read_file(folder / "report"), HasSubstr("archive_missing"));
}

}  // namespace
}  // namespace medusa::testing
