#include "tests/cli/fixture.hpp"

#include <algorithm>
#include <thread>

#include "serialization/archive.hpp"
#include "serialization/full_check.hpp"

namespace medusa::testing {

::testing::AssertionResult fails(const outcome& result, const std::vector<std::string>& words, int status) {
  if (result.status != status)
    return ::testing::AssertionFailure() << "expected status " << status << ", got " << result;
  for (const std::string& each : words) {
    if (occurrences(result.out + result.err, each) == 0) {
      return ::testing::AssertionFailure() << "\"" << each << "\" is missing from " << result;
    }
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult succeeds(const outcome& result, const std::vector<std::string>& words) {
  return fails(result, words, 0);
}

std::size_t occurrences(const std::string& text, const std::string& part) {
  std::size_t count = 0;
  for (std::size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

bool eventually(const std::function<bool()>& holds) {
  for (int tries = 0; tries < 6000; ++tries) {
    if (holds()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return false;
}

void check_archive(const std::string& path) {
  const archive opened(path);
  opened.check_whole();
  check_all_records(opened, opened.index());
}

command_test::command_test() {
  std::filesystem::create_directory(output);
  std::filesystem::create_directory(temporary);
}

outcome command_test::medusa(const command& arguments, environment changes) const {
  changes.insert(usual.begin(), usual.end());
  return run(command{program} + arguments, changes);
}

}  // namespace medusa::testing
