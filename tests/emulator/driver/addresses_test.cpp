// The emulator puts memory where NVIDIA's drivers do.

#include "tests/contract/fixture.hpp"
#include "tests/support/sanitizers.hpp"

namespace medusa::testing {
namespace {

using LowAddresses = driver_test;

TEST_F(LowAddresses, AreTheDefaultForPoolsPinnedMemoryAndTheDriversOwn) {
  if (has_shadow_memory) GTEST_SKIP() << "a sanitizer may be keeping them";
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_QUIRKS", std::nullopt});
  CUdeviceptr pooled = 0;
  OK(cuMemAllocAsync(&pooled, 64, stream));
  EXPECT_EQ(pooled, 0x302000000U);
  EXPECT_EQ(reinterpret_cast<CUdeviceptr>(allocate_pinned(4)), 0x204a00000U);
  unsigned type = 0;
  OK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0x200000000));
  EXPECT_EQ(cuMemcpyAsync(word, 0x200000000, 4, stream), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(LowAddresses, OfFreedPinnedMemoryAreRefusedAndThenReused) {
  void* first = nullptr;
  OK(cuMemAllocHost(&first, 5000));
  *static_cast<unsigned*>(first) = 7;
  OK(cuMemFreeHost(first));
  EXPECT_EQ(cuMemcpyHtoD(word, first, 4), CUDA_ERROR_INVALID_VALUE);
  unsigned* second = allocate_pinned(5000);
  EXPECT_NE(*second, 7U);
  EXPECT_TRUE(second == first || reinterpret_cast<CUdeviceptr>(first) >> 40 != 0);
}

TEST_F(LowAddresses, RunOutAndOthersFollow) {
  if (has_shadow_memory) GTEST_SKIP() << "its shadow would be too large";
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_MEMORY", "80G"});
  CUdeviceptr pooled = 0;
  OK(cuMemAllocAsync(&pooled, std::size_t{40} << 30, stream));
  EXPECT_NE(pooled >> 40, 0U);
  write(pooled, 7);
  EXPECT_EQ(read(pooled), 7U);
}

}  // namespace
}  // namespace medusa::testing
