// What lookups return with the preload, against what the driver returns without it. CTest runs this
// on the emulator and on NVIDIA's library, which answers lookups without a GPU.
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <link.h>

#include <cstdio>
#include <sstream>

#include "tests/interpose/hook_table.hpp"
#include "tests/interpose/shared_library.hpp"

namespace medusa::testing {
namespace {

using ::testing::HasSubstr;

// One line from programs/answer.hpp.
struct answer {
  std::string question;
  std::string status;
  std::string owner;
  std::string symbol;
};

std::vector<answer> parse_answers(const std::string& text) {
  std::vector<answer> answers;
  std::istringstream lines(text);
  for (answer next; std::getline(lines, next.question, '\t') && std::getline(lines, next.status, '\t') &&
                    std::getline(lines, next.owner, '\t') && std::getline(lines, next.symbol);) {
    answers.push_back(next);
  }
  return answers;
}

// Empty if there is no driver.
std::string driver_path() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  link_map* loaded = nullptr;
  return driver != nullptr && dlinfo(driver, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) == 0
             ? loaded->l_name
             : "";
}

// cuMemcpyHtoDAsync_v2_ptsz is a version of cuMemcpyHtoDAsync.
std::string family_of(const std::string& symbol) { return symbol.substr(0, symbol.find('_')); }

// Every symbol and family that the driver or Medusa has, and some that neither has.
command all_names() {
  std::set<std::string> names = {"", "cu", "cuAbsent", "cuMemAlloc_v9", "cumemalloc"};
  for (const std::string& path : {driver_path(), medusa_library()}) {
    for (const std::string& symbol : shared_library(path).exports) {
      if (symbol.starts_with("cu") || symbol.starts_with("nccl")) names.insert({symbol, family_of(symbol)});
    }
  }
  return {names.begin(), names.end()};
}

std::vector<answer> ask_driver(const environment& changes) {
  const outcome result = run(command{test_program("ask_driver")} + all_names(), changes);
  EXPECT_EQ(result.status, 0) << result.err;
  return parse_answers(result.out);
}

const std::vector<answer>& answers_of_the_driver() {
  static const std::vector<answer> answers = ask_driver({});
  return answers;
}

// Returns how many answers are hooks.
int expect_same_but_for_hooks(const std::vector<answer>& plain, const std::vector<answer>& hooked,
                              preload_mode mode) {
  const std::set<std::string> substituted = substituted_symbols(mode);
  int hooks = 0;
  EXPECT_EQ(hooked.size(), plain.size());
  for (std::size_t index = 0; index < std::min(plain.size(), hooked.size()); ++index) {
    const answer& own = plain[index];
    const answer& got = hooked[index];
    if (got.question != own.question) {
      ADD_FAILURE() << "the lookups part at \"" << own.question << "\" and \"" << got.question << '"';
      break;
    }
    const bool is_hook = substituted.contains(own.symbol);
    EXPECT_EQ(got.status, own.status) << own.question;
    EXPECT_EQ(got.symbol, own.symbol) << own.question;
    EXPECT_EQ(got.owner, is_hook ? "libmedusa.so" : own.owner) << own.question;
    hooks += is_hook ? 1 : 0;
  }
  return hooks;
}

class lookups : public ::testing::Test {
 protected:
  void SetUp() override {
    if (driver_path().empty())
      GTEST_SKIP() << "this machine has no libcuda.so.1; see docs/internals/testing.md";
  }
};

class lookups_when : public lookups, public ::testing::WithParamInterface<preload_mode> {
 protected:
  temporary_folder folder_;
};
INSTANTIATE_TEST_SUITE_P(preload, lookups_when, every_mode(), name_of_mode);

TEST_P(lookups_when, every_name_version_and_flag_gives_the_drivers_symbol_or_its_hook) {
  ASSERT_GT(answers_of_the_driver().size(), 1000);
  const int hooks = expect_same_but_for_hooks(answers_of_the_driver(),
                                              ask_driver(preloaded(GetParam(), folder_)), GetParam());
  EXPECT_EQ(hooks == 0, substituted_symbols(GetParam()).empty());
}

TEST_P(lookups_when, nvidias_runtime_gets_the_drivers_symbol_or_its_hook) {
  if (on_emulator()) GTEST_SKIP() << "NVIDIA's runtime needs NVIDIA's driver";
  const temporary_folder logs;
  const std::string spy = test_program("liblookup_spy.so");
  environment changes = preloaded(GetParam(), folder_, spy + ":" + medusa_library());
  changes["LOOKUP_LOG"] = logs / "hooked";
  ASSERT_EQ(run({test_program("runtime_program")}, changes).status, 0);
  ASSERT_EQ(
      run({test_program("runtime_program")}, {{"LD_PRELOAD", spy}, {"LOOKUP_LOG", logs / "plain"}}).status,
      0);

  const std::vector<answer> plain = parse_answers(read_file(logs / "plain"));
  const int hooks = expect_same_but_for_hooks(plain, parse_answers(read_file(logs / "hooked")), GetParam());
  std::printf("%zu lookups, of which %d gave hooks\n", plain.size(), hooks);
  EXPECT_GT(plain.size(), 400);
  EXPECT_EQ(hooks == 0, substituted_symbols(GetParam()).empty());
}

TEST_P(lookups_when, a_runtime_program_prints_the_same) {
  if (on_emulator()) GTEST_SKIP() << "NVIDIA's runtime needs NVIDIA's driver";
  const outcome plain = run({test_program("runtime_program")});
  const outcome hooked = run({test_program("runtime_program")}, preloaded(GetParam(), folder_));
  ASSERT_THAT(plain.out, HasSubstr("cudaMalloc"));
  EXPECT_EQ(hooked.status, plain.status);
  EXPECT_EQ(hooked.out, plain.out);
}

// NVIDIA names each type after the function, the first version that has it, and the stream variant.
TEST_F(lookups, each_hook_has_the_type_that_the_driver_serves_its_symbol_for) {
  if (on_emulator()) GTEST_SKIP() << "only NVIDIA's driver is an authority on this";
  std::map<std::string, std::string> symbols;  // by type
  for (const answer& next : answers_of_the_driver()) {
    std::string route;
    std::string name;
    std::string version;
    std::istringstream(next.question) >> route >> name >> version;
    if (route != "cuGetProcAddress_v2" || !next.symbol.starts_with("cu")) continue;
    const bool per_thread = next.symbol.ends_with("_ptsz") || next.symbol.ends_with("_ptds");
    const std::string variant = per_thread ? next.symbol.substr(next.symbol.size() - 5) : "";
    symbols["PFN_" + name.append("_v").append(version).append(variant)] = next.symbol;
  }
  for (const hook_row& row : hook_rows()) {
    if (row.symbol.starts_with("nccl")) continue;
    EXPECT_EQ(symbols[row.type], row.symbol) << row.type;
  }
}

// A copy or fill that Medusa does not see is missing after a restore, so every kind counts.
TEST_F(lookups, the_table_has_every_version_of_its_functions_and_every_copy_and_fill) {
  std::set<std::string> families;
  std::set<std::string> known;
  for (const hook_row& row : hook_rows()) {
    families.insert(family_of(row.symbol));
    known.insert(row.symbol);
    // What CUDA 3.2 replaced has 32-bit addresses, and is left out on purpose.
    if (row.type.ends_with("_v3020")) known.insert(family_of(row.symbol));
  }
  std::set<std::string> missed;
  for (const answer& next : answers_of_the_driver()) {
    std::string route;
    std::string name;
    std::istringstream(next.question) >> route >> name;
    const bool matters =
        families.contains(family_of(name)) || name.starts_with("cuMemcpy") || name.starts_with("cuMemset");
    if (matters && next.symbol != "nothing" && !known.contains(next.symbol)) missed.insert(next.symbol);
  }
  EXPECT_THAT(missed, ::testing::IsEmpty()) << "these need rows in interpose/hooks.def";
}

}  // namespace
}  // namespace medusa::testing
