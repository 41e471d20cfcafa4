// Tests that go wrong on purpose, for bundle_test.py.
#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>

namespace {

TEST(faulty, passes) { EXPECT_STREQ(std::getenv("FROM_THE_LIST"), "a b"); }
TEST(faulty, fails) { FAIL() << "on purpose"; }
TEST(faulty, dies) { std::raise(SIGKILL); }
TEST(faulty, passes_after_the_death) { SUCCEED(); }

// It leaves a child in another process group, as real tests do, and writes the child's id to HANG.
TEST(faulty, hangs) {
  const char* path = std::getenv("HANG");
  if (path == nullptr) GTEST_SKIP();
  if (fork() == 0) {
    setpgid(0, 0);
    std::ofstream(path) << getpid() << '\n';
  }
  sleep(600);
}

}  // namespace
