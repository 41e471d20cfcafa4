// libmedusa.so as a file: what it adds to a process and what it asks of it.
#include <gmock/gmock.h>

#include "tests/interpose/hook_table.hpp"
#include "tests/interpose/shared_library.hpp"

namespace medusa::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::Each;
using ::testing::Not;
using ::testing::StartsWith;

TEST(library, exports_the_hooks_and_the_api_and_nothing_else) {
  std::set<std::string> exports = shared_library(medusa_library()).exports;
  for (const hook_row& row : hook_rows()) EXPECT_EQ(exports.erase(row.symbol), 1) << row.symbol;
  EXPECT_EQ(exports.erase("dlsym"), 1);
  EXPECT_THAT(exports, Each(StartsWith("medusa_")));
}

TEST(library, exports_every_function_of_the_header) {
  const std::string header = read_file(built("include/medusa/medusa.h"));
  const std::string marker = "  MEDUSA_FORWARD_(";
  const std::set<std::string> exports = shared_library(medusa_library()).exports;
  int functions = 0;
  for (std::size_t at = header.find(marker); at != std::string::npos;
       at = header.find(marker, at), ++functions) {
    at += marker.size();
    const std::string name = header.substr(at, header.find(',', at) - at);
    EXPECT_TRUE(exports.contains(name)) << name;
  }
  EXPECT_GT(functions, 10);
}

TEST(library, hooks_no_launch) {
  EXPECT_THAT(shared_library(medusa_library()).exports, Each(Not(ContainsRegex("^cu.*Launch"))));
}

TEST(library, needs_only_the_c_library) {
  const shared_library library(medusa_library());
  EXPECT_THAT(library.needed, Each(ContainsRegex("^(lib(c|m|dl|rt|pthread)\\.so|ld-linux)")));
  // A program's own zstd or C++ library would answer for these.
  EXPECT_THAT(library.imports, Each(Not(ContainsRegex("^(_Z|_Unwind|ZSTD|LZ4|XXH|cu[A-Z]|nccl)"))));
}

// The compiler's start-up file adds one to every library. The static libstdc++, whose sources end in .cc,
// adds some that number its locale facets and reserve memory for exceptions.
TEST(library, has_only_the_constructor_that_notes_standard_error) {
  const shared_library library(medusa_library());
  std::size_t expected = shared_library(test_program("libplugin.so")).constructors + 1;
  for (const std::string& name : library.locals) {
    if (!name.starts_with("_GLOBAL__sub_I")) continue;
    EXPECT_THAT(name, ::testing::EndsWith(".cc"));
    ++expected;
  }
  EXPECT_EQ(library.constructors, expected);
}

}  // namespace
}  // namespace medusa::testing
