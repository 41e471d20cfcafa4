// The ways in which libmedusa.so can be in a process.
#pragma once

#include <gtest/gtest.h>

#include "tests/support/process.hpp"

namespace medusa::testing {

enum class preload_mode { idle, recording, restoring, checking, disabled };

inline std::string test_program(const std::string& name) { return built("libexec/tests/" + name); }
inline std::string medusa_library() { return built("lib/libmedusa.so"); }

// The archive does not exist, and the journals' folder is `folder`.
inline environment preloaded(preload_mode mode, const temporary_folder& folder,
                             const std::string& libraries = medusa_library()) {
  environment changes{{"LD_PRELOAD", libraries}};
  if (mode != preload_mode::idle && mode != preload_mode::recording) {
    changes["MEDUSA_ARCHIVE"] = folder / "absent.medusa";
  }
  if (mode == preload_mode::recording || mode == preload_mode::checking)
    changes["MEDUSA_JOURNAL"] = folder.path();
  if (mode == preload_mode::disabled) changes["MEDUSA_DISABLE"] = "1";
  return changes;
}

inline auto every_mode() {
  return ::testing::Values(preload_mode::idle, preload_mode::recording, preload_mode::restoring,
                           preload_mode::checking, preload_mode::disabled);
}

inline std::string name_of_mode(const ::testing::TestParamInfo<preload_mode>& test) {
  const char* const names[] = {"idle", "recording", "restoring", "checking", "disabled"};
  return names[static_cast<int>(test.param)];
}

}  // namespace medusa::testing
