// A large file with no build id is read once, ahead of its stage.

#include <gtest/gtest.h>

#include <fstream>
#include <thread>

#include "runtime/driver/objects.hpp"
#include "tests/support/files.hpp"

namespace medusa::testing {
namespace {

std::uint64_t bytes_read_by_this_thread() {
  std::string name;
  std::uint64_t bytes = 0;
  std::ifstream("/proc/thread-self/io") >> name >> bytes;
  return bytes;
}

TEST(file_identity, a_large_file_is_read_again_only_after_it_changes) {
  const temporary_folder folder;
  const std::string path = folder / "library.so";
  constexpr std::uint64_t size = 17 << 20;
  write_file(path, std::string(size, 'a'));
  file_record first;
  std::thread([&] { first = describe_file(path); }).join();
  EXPECT_TRUE(is_known_by_contents(first));

  const std::uint64_t before = bytes_read_by_this_thread();
  EXPECT_EQ(file_id(path), first.id);
  EXPECT_LT(bytes_read_by_this_thread() - before, size / 100);

  std::this_thread::sleep_for(std::chrono::milliseconds(20));  // a tick of the files' clock
  std::fstream(path).seekp(size / 2).put('b');
  EXPECT_NE(file_id(path), first.id);
}

}  // namespace
}  // namespace medusa::testing
