#include "runtime/memory/address_plan.hpp"

#include <gtest/gtest.h>

#include <random>

#include "serialization/chunks.hpp"

namespace medusa {
namespace {

constexpr std::uint64_t granule = 2 << 20;
constexpr range addresses{1ULL << 40, 1ULL << 32};

allocation_key key_of(std::uint64_t size, std::uint32_t slot = 0, memory_kind kind = memory_kind::device,
                      std::uint32_t device = 0) {
  return {{0, kind, device, size}, slot};
}

TEST(address_plan, a_placed_key_keeps_its_address_to_itself) {
  address_plan plan(addresses, granule);
  const placement first{key_of(1000), plan.take(key_of(1000), 0)};
  EXPECT_TRUE(plan.place(first));
  EXPECT_FALSE(plan.place(first));
  plan.give_back(first);
  EXPECT_EQ(plan.take(key_of(999), 0), first.address + 1024);
  EXPECT_EQ(plan.take(first.key, 0), first.address);
}

TEST(address_plan, unrecorded_keys_go_above_the_placements) {
  address_plan plan(addresses, granule);
  plan.follow({{key_of(100), addresses.address + 5 * granule + 512}});
  EXPECT_EQ(plan.take(key_of(100, 1), 0), addresses.address + 6 * granule);
  EXPECT_EQ(plan.take(key_of(100), 0), addresses.address + 5 * granule + 512);
}

TEST(free_space, finds_what_a_search_from_the_lowest_address_finds) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test repeats
  free_space fast;
  range_set plain;
  fast.add(addresses);
  plain.add(addresses);
  std::vector<range> taken;
  for (int step = 0; step < 20'000; ++step) {
    if (!taken.empty() && random() % 9 < 4) {
      std::swap(taken[random() % taken.size()], taken.back());
      fast.add(taken.back());
      plain.add(taken.back());
      taken.pop_back();
      continue;
    }
    const std::uint64_t size = 1 + random() % 24;
    const std::uint64_t alignment = random() % 4 == 0 ? 8 : 1;
    const range fit{plain.first_fit(size, alignment, 64), size};
    ASSERT_EQ(fast.first_fit(size, alignment, 64), fit.address) << "step " << step;
    fast.remove(fit);
    plain.remove(fit);
    taken.push_back(fit);
  }
}

TEST(address_plan, refuses_impossible_placements_and_requests) {
  const auto follow = [](const std::vector<placement>& placements) {
    address_plan(addresses, granule).follow(placements);
  };
  EXPECT_THROW(follow({{key_of(1024), addresses.address}, {key_of(8), addresses.address + 512}}),
               damaged_archive);
  EXPECT_THROW(follow({{key_of(granule), addresses.address + 512}}), damaged_archive);
  EXPECT_THROW(follow({{key_of(8), addresses.end()}}), damaged_archive);
  EXPECT_THROW(follow({{key_of(8, 0, memory_kind::pinned), addresses.address}}), damaged_archive);
  address_plan plan(addresses, granule);
  EXPECT_EQ(plan.take(key_of(addresses.size), 0), 0U);
  EXPECT_EQ(plan.take(key_of(UINT64_MAX), 0), 0U);
}

TEST(address_plan, live_allocations_never_overlap_or_share_a_granule_across_devices) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  address_plan plan(addresses, granule);
  std::vector<placement> live;
  range_set used;
  std::map<std::uint64_t, std::uint32_t> small_granules;
  for (std::uint32_t step = 0; step < 3000; ++step) {
    const allocation_key key = key_of(1 + random() % (2U << random() % 22), step,
                                      static_cast<memory_kind>(random() % 2), random() % 2);
    const range taken{plan.take(key, 0), key.group.size};
    const bool on_host = key.group.kind == memory_kind::pinned;
    ASSERT_TRUE(
        (on_host ? address_plan::host_part(addresses) : address_plan::device_part(addresses)).holds(taken));
    ASSERT_TRUE(used.inside(taken).empty());
    if (plan.is_small(key.group)) {
      ASSERT_EQ(taken.address / granule, (taken.end() - 1) / granule);
      ASSERT_EQ(small_granules.emplace(taken.address / granule, key.group.device).first->second,
                key.group.device);
    }
    used.add(taken);
    live.push_back({key, taken.address});
    if (random() % 4 == 0) continue;
    std::swap(live[random() % live.size()], live.back());
    plan.give_back(live.back());
    used.remove({live.back().address, live.back().key.group.size});
    live.pop_back();
  }
}

}  // namespace
}  // namespace medusa
