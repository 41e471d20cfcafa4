// NVIDIA's own kernels, launched through NVIDIA's runtime.
#include <gtest/gtest.h>

#include "tests/support/process.hpp"

namespace medusa::testing {
namespace {

constexpr int no_cublas_status = 77;

TEST(cublas, a_restored_graph_of_gemms_gives_the_right_products) {
  if (on_emulator()) GTEST_SKIP() << "NVIDIA's runtime and cuBLAS need a GPU, and this is the emulator";
  const command program = {built("libexec/tests/gemm_program")};
  const outcome normal = run(program);
  if (normal.status == no_cublas_status) GTEST_SKIP() << normal.err;
  ASSERT_EQ(normal.out, "ran, 18 of 18 products are right\n") << normal;

  const temporary_folder folder;
  const std::string archive = folder / "gemms.medusa";
  const outcome captured = run(command{built("bin/medusa"), "capture", "-o", archive, "--"} + program);
  ASSERT_EQ(captured.status, 0) << captured;
  const outcome restored = run(command{built("bin/medusa"), "run", archive, "--strict", "--"} + program);
  EXPECT_EQ(restored.status, 0) << restored;
  EXPECT_EQ(restored.out, "restored, 18 of 18 products are right\n") << restored;
  std::cout << captured.err << restored.err << run({built("bin/medusa"), "inspect", archive}).out;
}

}  // namespace
}  // namespace medusa::testing
