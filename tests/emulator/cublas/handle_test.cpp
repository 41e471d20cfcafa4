// What the stand-in does with the driver, which is what Medusa sees of it, and what it refuses.
#include <dlfcn.h>
#include <medusa/emulator.h>

#include "tests/emulator/cublas/fixture.hpp"

namespace medusa::testing {
namespace {

class handles : public cublas_test {
 protected:
  void SetUp() override {
    cublas_test::SetUp();
    a = make(CUDA_R_32F, 256, 8);
    c = make(CUDA_R_32F, 8, 8);
  }

  cublasStatus_t split_product() { return linear(a, a, c, 8); }
  void expect_product() { EXPECT_EQ(download(c), reference(CUBLAS_OP_T, CUBLAS_OP_N, 1, a, a, 0, c)); }

  long allocations_in(CUgraph graph) {
    return std::ranges::count(nodes_of(graph), CU_GRAPH_NODE_TYPE_MEM_ALLOC, type_of);
  }

  matrices a{};
  matrices c{};
};

TEST_F(handles, a_handle_has_device_memory_of_its_own) {
  const auto before = medusa_emulator_live_count("allocations");
  cublasHandle_t second = nullptr;
  BLAS(cublasCreate(&second));
  EXPECT_EQ(medusa_emulator_live_count("allocations"), before + 1);
  BLAS(cublasDestroy(second));
  EXPECT_EQ(medusa_emulator_live_count("allocations"), before);
}

TEST_F(handles, kernels_are_loaded_at_the_first_product_even_under_capture) {
  IN_OWN_PROCESS();
  EXPECT_EQ(medusa_emulator_live_count("libraries"), 0);
  CUgraph graph = capture([&] { BLAS(split_product()); });
  EXPECT_EQ(medusa_emulator_live_count("libraries"), 1);
  EXPECT_EQ(allocations_in(graph), 1);
  EXPECT_EQ(download(c), c.values);
  run(instantiate(graph));
  expect_product();
}

TEST_F(handles, the_users_workspace_serves_until_the_stream_is_set) {
  const matrices workspace = make(CUDA_R_32F, 256, 1);
  BLAS(cublasSetWorkspace(handle, workspace.address, 1023));
  BLAS(split_product());
  EXPECT_EQ(download(workspace), workspace.values);
  BLAS(cublasSetWorkspace(handle, workspace.address, 1024));
  EXPECT_EQ(allocations_in(capture([&] { BLAS(split_product()); })), 0);
  BLAS(split_product());
  EXPECT_NE(download(workspace), workspace.values);
  expect_product();
  BLAS(cublasSetStream(handle, stream));
  EXPECT_EQ(allocations_in(capture([&] { BLAS(split_product()); })), 1);
}

TEST_F(handles, streams_take_turns_with_the_handles_workspace) {
  CUstream other = make_stream();
  gate held(stream);
  BLAS(split_product());
  BLAS(cublasSetStream(handle, other));
  BLAS(split_product());
  EXPECT_EQ(cuStreamQuery(other), CUDA_ERROR_NOT_READY);
  held.open();
  OK(cuStreamSynchronize(other));
  EXPECT_TRUE(held.passed());
  expect_product();
}

TEST_F(handles, a_thread_with_no_context_gets_the_handles) {
  on_other_thread([&] {
    OK(cuCtxSetCurrent(nullptr));
    BLAS(split_product());
  });
  expect_product();
}

TEST_F(handles, bad_arguments_get_the_documented_statuses) {
  EXPECT_EQ(cublasSetStream(nullptr, stream), CUBLAS_STATUS_NOT_INITIALIZED);
  EXPECT_EQ(cublasSetWorkspace(handle, a.as<char>() + 128, 256), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(linear(a, a, c, -1), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(linear(a, make(CUDA_R_32F, 255, 8), c, 8), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(linear(a, make(CUDA_R_16F, 256, 8), c, 8), CUBLAS_STATUS_NOT_SUPPORTED);
  EXPECT_EQ(linear(a, a, make(CUDA_R_16F, 8, 8), 8), CUBLAS_STATUS_NOT_SUPPORTED);
  EXPECT_EQ(download(c), c.values);
}

TEST_F(handles, a_function_that_is_not_emulated_says_so) {
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(cublasSswap(handle, 1, a.as<float>(), 1, c.as<float>(), 1), CUBLAS_STATUS_NOT_SUPPORTED);
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "medusa emulator: cublasSswap_v2 is not emulated\n");
}

TEST(libraries, each_has_its_own_symbol_version_and_reports_it) {
  for (const int major : {12, 13}) {
    for (const std::string stem : {"cublas", "cublasLt"}) {
      const std::string name = "lib" + stem + ".so." + std::to_string(major);
      void* const library = dlopen(name.c_str(), RTLD_NOW);
      ASSERT_NE(library, nullptr) << dlerror();
      void* const found = dlvsym(library, (stem + "GetProperty").c_str(), name.c_str());
      ASSERT_NE(found, nullptr) << name;
      int reported = 0;
      BLAS(reinterpret_cast<decltype(&cublasGetProperty)>(found)(MAJOR_VERSION, &reported));
      EXPECT_EQ(reported, major);
    }
  }
}

}  // namespace
}  // namespace medusa::testing
