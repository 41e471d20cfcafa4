// The lines by which the self-test's program talks to `medusa doctor --self-test` on its standard output.
// Other lines, such as a library's, may come between them. The fields of a line are separated by tabs:
//
//   self-test  WORD  CHECK  TEXT
#pragma once

#include <string_view>

namespace medusa::self_test::protocol {

inline constexpr std::string_view prefix = "self-test\t";

inline constexpr std::string_view listed = "listed";  // the text is the check's group, a tab, and its feature
inline constexpr std::string_view began = "began";    // what happens now belongs to this check, or to none
inline constexpr std::string_view passed = "passed";  // the text is a note, or what the graphs computed
inline constexpr std::string_view skipped = "skipped";
inline constexpr std::string_view failed = "failed";  // the program then exits, as its context may be broken

// The checks of one group can run in one start of the program.
inline constexpr std::string_view contract = "contract";
inline constexpr std::string_view stages = "stages";
inline constexpr std::string_view ranks = "ranks";
inline constexpr std::string_view unstaged = "unstaged";

// The one check whose stage capture must refuse to save.
inline constexpr std::string_view unsaveable_check = "host-callbacks";

}  // namespace medusa::self_test::protocol
