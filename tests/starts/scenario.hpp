// Starts a scripted program normally, under `medusa capture` and under `medusa run`.
//
// The program is this test binary again, running only the current test. There the scenario's
// constructor runs the script and exits, so a test has one scenario, and makes it first.
#pragma once

#include <gmock/gmock.h>

#include "tests/starts/program.hpp"
#include "tests/support/process.hpp"

#define ONLY_ON_EMULATOR() \
  if (!::medusa::testing::on_emulator()) GTEST_SKIP() << "It needs the emulator's controls."

namespace medusa::testing {

using ::testing::HasSubstr;
using ::testing::Not;
using script = std::function<void(program&)>;

struct start : outcome {
  std::string results;  // what the program printed, rank by rank
  std::string stages;   // from the report: "restored,always_runs,buffer_changed", with " | " between ranks
};

class scenario {
 public:
  explicit scenario(const script& run);

  start normal(const std::string& variant = "");
  start capture(const std::string& variant = "");
  start restore(const std::string& variant = "");
  start verify(const std::string& variant = "");

  // Each compares a start under `medusa run` with a normal one of the same variant, and returns the first.
  start expect_stages(const std::string& stages, const std::string& variant = "");
  // There is one line for the miss, which has `text`.
  start expect_miss(const std::string& stages, const std::string& text, const std::string& variant = "");

  // These capture first. The first two expect no warning, and one stage.
  void expect_restored(const std::string& variant = "");
  void expect_always_runs(const std::string& reason, const std::string& variant = "");
  start expect_captured(const std::string& variant = "");

  temporary_folder folder;
  std::string archive = folder / "test.medusa";
  std::string medusa = built("bin/medusa");
  command engine;
  command options;  // for `medusa capture` or `medusa run`
  environment changes;

 private:
  start launch(const command& prefix, const std::string& variant);
};

// Adds a stage that restores, since a capture with none fails.
void add_plain_stage(program& engine);

}  // namespace medusa::testing
