#include "evidence/digests.hpp"

#include <gtest/gtest.h>

#include <random>

#include "serialization/evidence.hpp"

namespace medusa::testing {
namespace {

std::string random_bytes(std::size_t size, unsigned seed) {
  std::mt19937 random(seed);
  std::string bytes(size, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

TEST(digests, an_area_of_any_size_has_a_bounded_number_of_blocks_that_cover_it) {
  for (const std::uint64_t size :
       {1ULL, 4096ULL, 4097ULL, 262'144ULL, 262'145ULL, 80ULL << 30, (80ULL << 30) - 1}) {
    ASSERT_LE(block_count(size), most_blocks) << size;
    std::uint64_t next = 100;
    for (std::uint64_t number = 0; number < block_count(size); ++number) {
      const range block = block_of(range{100, size}, number);
      EXPECT_EQ(block.address, next);
      EXPECT_NE(block.size, 0U);
      next = block.end();
    }
    EXPECT_EQ(next, 100 + size);
  }
}

TEST(digests, a_changed_bit_or_two_swapped_words_change_their_block_alone) {
  const std::string bytes = random_bytes(20'003, 1);
  const std::vector<std::uint64_t> before = block_digests(bytes);
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): it must repeat
  for (int trial = 0; trial < 200; ++trial) {
    std::string changed = bytes;
    std::size_t offset = trial == 1 ? bytes.size() - 1 : random() % bytes.size();
    if (trial % 2 == 1) {
      changed[offset] = static_cast<char>(changed[offset] ^ 1 << random() % 8);
    } else {
      offset = offset / 32 * 16;
      std::swap_ranges(&changed[offset], &changed[offset + 8], &changed[offset + 8]);
    }
    const std::vector<std::uint64_t> after = block_digests(changed);
    for (std::size_t block = 0; block < before.size(); ++block)
      ASSERT_EQ(after[block] != before[block], block == offset / block_bytes(bytes.size())) << offset;
  }
}

TEST(digests, the_kernel_computes_what_the_host_does) {
  CUcontext context = nullptr;
  ASSERT_EQ(cuInit(0), CUDA_SUCCESS);
  ASSERT_EQ(cuDevicePrimaryCtxRetain(&context, 0), CUDA_SUCCESS);
  ASSERT_EQ(cuCtxSetCurrent(context), CUDA_SUCCESS);
  device_table devices;
  ASSERT_EQ(devices.current(), 0U);
  const std::string bytes = random_bytes(9 << 20, 3);
  CUdeviceptr buffer = 0;
  ASSERT_EQ(cuMemAlloc(&buffer, bytes.size()), CUDA_SUCCESS);
  devices.write(0, buffer, bytes);

  memory_reader on_host(devices);
  memory_reader on_device(devices, UINT64_MAX);
  // Whole words, a last word in part, a last block that is only such a part, and a start inside a word.
  for (const range part : {range{0, 9 << 20}, {8, (3 << 20) + 5}, {16, 63 * 20'480 + 3}, {3, 2 << 20}}) {
    const std::vector<std::uint64_t> expected = block_digests(bytes.substr(part.address, part.size));
    const memory_part live{{buffer + part.address, part.size}, 0, true};
    EXPECT_EQ(on_host.digests(live), expected) << part.size;
    EXPECT_EQ(on_device.digests(live), expected) << part.size;
  }
  EXPECT_EQ(cuMemFree(buffer), CUDA_SUCCESS);
}

}  // namespace
}  // namespace medusa::testing
