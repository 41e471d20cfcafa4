// Assertions about data that must be refused.
#pragma once

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <functional>
#include <string>

#include "serialization/chunks.hpp"
#include "support/file.hpp"

namespace medusa::testing {

template <typename Error = damaged_archive>
::testing::AssertionResult is_refused(const std::string& words, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& problem) {
    if (std::string(problem.what()).find(words) != std::string::npos) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "\"" << problem.what() << "\" lacks \"" << words << '"';
  }
  return ::testing::AssertionFailure() << "it was accepted, and \"" << words << "\" was expected";
}

// In a child process that may grow by only so much. A sanitizer's own memory is not Medusa's, so it lifts the
// cap.
inline void expect_refusal_within([[maybe_unused]] std::uint64_t mebibytes, const std::string& words,
                                  const std::function<void()>& action) {
  const auto capped = [&] {
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    const std::uint64_t most =
        std::stoull(read_whole_file("/proc/self/statm")) * getpagesize() + (mebibytes << 20);
    const rlimit limit{most, most};
    if (setrlimit(RLIMIT_AS, &limit) != 0) _exit(2);
#endif
    const ::testing::AssertionResult result = is_refused(words, action);
    std::fputs(result.message(), stderr);
    _exit(result ? 0 : 1);
  };
  EXPECT_EXIT(capped(), ::testing::ExitedWithCode(0), "") << words;
}

}  // namespace medusa::testing
