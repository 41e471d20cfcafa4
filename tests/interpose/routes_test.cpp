// Every way to reach a driver function leads to its hook.
#include <gtest/gtest.h>

#include <sstream>

#include "support/settings.hpp"
#include "tests/interpose/preload.hpp"

namespace medusa::testing {
namespace {

// By route: whether the memory came from Medusa's range.
std::map<std::string, bool> allocate_by_every_route(preload_mode mode) {
  const temporary_folder folder;
  const outcome result = run({test_program("allocation_routes")}, preloaded(mode, folder));
  EXPECT_EQ(result.status, 0) << result;
  std::map<std::string, bool> in_range;
  std::istringstream lines(result.out);
  std::uint64_t address = 0;
  for (std::string route; lines >> route >> address;)
    in_range[route] = settings::address_range().holds(address);
  EXPECT_EQ(in_range.size(), 9) << result;
  return in_range;
}

TEST(routes, all_allocate_from_the_fixed_range_when_recording) {
  for (const auto& [route, in_range] : allocate_by_every_route(preload_mode::recording)) {
    EXPECT_TRUE(in_range) << route;
  }
}

TEST(routes, all_reach_the_driver_when_there_is_nothing_to_record_or_restore) {
  for (const preload_mode mode : {preload_mode::idle, preload_mode::restoring, preload_mode::disabled}) {
    for (const auto& [route, in_range] : allocate_by_every_route(mode)) EXPECT_FALSE(in_range) << route;
  }
}

}  // namespace
}  // namespace medusa::testing
