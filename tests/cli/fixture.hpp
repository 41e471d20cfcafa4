// Runs the medusa command with a folder for its output, and one of its own for temporary files.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "tests/support/process.hpp"

namespace medusa::testing {

// Both check the status, and that standard output or error holds all the words.
::testing::AssertionResult succeeds(const outcome& result, const std::vector<std::string>& words = {});
::testing::AssertionResult fails(const outcome& result, const std::vector<std::string>& words,
                                 int status = 1);

[[nodiscard]] std::size_t occurrences(const std::string& text, const std::string& part);
[[nodiscard]] std::vector<std::string> names_in(const std::string& folder);
// False only after so long that it must be a hang.
[[nodiscard]] bool eventually(const std::function<bool()>& holds);
// Throws unless the file is a whole archive.
void check_archive(const std::string& path);

// "--" and scripted_engine with these steps.
[[nodiscard]] command scripted(const command& steps);

class command_test : public ::testing::Test {
 protected:
  command_test();

  [[nodiscard]] outcome medusa(const command& arguments, environment changes = {}) const;

  temporary_folder folder;
  std::string program = built("bin/medusa");
  std::string output = folder / "out";
  std::string temporary = folder / "tmp";
  std::string path = output + "/a.medusa";
  environment usual{{"TMPDIR", temporary}, {"HOME", std::nullopt}};
};

}  // namespace medusa::testing
