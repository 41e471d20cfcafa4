// The bytes that each kind of copy and fill reaches, and which of them Medusa's allocations admit.
#include "runtime/memory/transfer.hpp"

#include <gtest/gtest.h>

#include <random>

#include "runtime/memory/extents.hpp"

namespace medusa {
namespace {

TEST(transfer, reaches_the_last_byte_of_any_box) {
  std::mt19937 random(14);  // NOLINT(bugprone-random-generator-seed): the cases are to repeat
  const auto up_to = [&](std::size_t most) {
    return std::uniform_int_distribution<std::size_t>(0, most)(random);
  };
  for (int round = 0; round < 500; ++round) {
    CUDA_MEMCPY3D copy{.dstXInBytes = up_to(5),
                       .dstY = up_to(3),
                       .dstZ = up_to(3),
                       .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                       .dstDevice = 1000,
                       .WidthInBytes = 1 + up_to(8),
                       .Height = 1 + up_to(3),
                       .Depth = 1 + up_to(3)};
    copy.dstPitch = copy.dstXInBytes + copy.WidthInBytes + up_to(4);
    copy.dstHeight = copy.dstY + copy.Height + up_to(2);
    std::uint64_t end = 0;
    std::uint64_t row = 1000;
    for (std::size_t z = 0; z < copy.dstZ + copy.Depth; ++z) {
      for (std::size_t y = 0; y < copy.dstHeight; ++y, row += copy.dstPitch) {
        if (y < copy.dstY + copy.Height) end = row + copy.dstXInBytes + copy.WidthInBytes;
      }
    }
    const transfer box = transfer_of(copy);
    EXPECT_EQ(box.reach(box.to), (range{1000, end - 1000}));
  }
}

TEST(transfer, sizes_that_overflow_do_not_wrap_around) {
  for (const transfer& fill : {fill_of(8, 4, 1ULL << 62), fill_of(8, 1, 1, (1ULL << 32) + 1, 1ULL << 32)})
    EXPECT_EQ(fill.reach(fill.to).size, UINT64_MAX);
}

TEST(transfer, a_batched_box_is_packed_unless_it_gives_its_lengths) {
  CUDA_MEMCPY3D_BATCH_OP copy{.extent = {4, 3, 2}};
  copy.src.type = copy.dst.type = CU_MEMCPY_OPERAND_TYPE_POINTER;
  copy.src.op.ptr = {100, 0, 0};
  copy.dst.op.ptr = {200, 10, 5};
  const transfer box = transfer_of(copy);
  EXPECT_EQ(box.reach(box.from), (range{100, 24}));
  EXPECT_EQ(box.reach(box.to), (range{200, 74}));
  copy.dst.type = CU_MEMCPY_OPERAND_TYPE_ARRAY;
  EXPECT_EQ(transfer_of(copy).to.base, 0);
}

TEST(extents, admit_what_stays_in_one_allocation_or_in_adjacent_reservations) {
  extent_table extents;
  extents.set_fixed_range({1000, 1000});
  extents.add({{1000, 100}, memory_kind::device});
  extents.add({{1100, 100}, memory_kind::reservation});
  extents.add({{1200, 100}, memory_kind::reservation});
  extents.add({{1300, 100}, memory_kind::device});
  extents.add({{5000, 100}, memory_kind::imported});
  for (const range good : {range{1000, 100}, {1099, 1}, {1150, 150}, {5000, 100}, {3000, 100}, {0, 50}})
    EXPECT_TRUE(extents.admits(good)) << good.address;
  for (const range bad : {range{1000, 101}, {1001, UINT64_MAX}, {1150, 151}, {1400, 1}, {5050, 51}})
    EXPECT_FALSE(extents.admits(bad)) << bad.address;
  extents.remove(1000);
  EXPECT_FALSE(extents.admits({1000, 1}));
}

}  // namespace
}  // namespace medusa
