// cuBLAS's kernels, launched through the runtime: NVIDIA's on a GPU, and the stand-ins on the emulator.
#include <gtest/gtest.h>

#include "tests/support/process.hpp"

namespace medusa::testing {
namespace {

constexpr int no_cublas_status = 77;

void expect_restored_products(const std::string& workspace_bytes) {
  const command program = on_emulator()
                              ? command{built("libexec/tests/gemm_shared_runtime"), "8", workspace_bytes}
                              : command{built("libexec/tests/gemm_program"), "1", workspace_bytes};
  const outcome normal = run(program);
  if (normal.status == no_cublas_status && !on_emulator()) GTEST_SKIP() << normal.err;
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

TEST(cublas, a_restored_graph_of_gemms_gives_the_right_products) { expect_restored_products("33554432"); }

// Under capture, cuBLAS then allocates in the graph.
TEST(cublas, a_graph_with_the_default_workspace_restores_too) { expect_restored_products("0"); }

}  // namespace
}  // namespace medusa::testing
