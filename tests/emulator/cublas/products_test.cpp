// The stand-in's results against the host's.
#include "tests/emulator/cublas/fixture.hpp"

namespace medusa::testing {
namespace {

constexpr cublasOperation_t plain = CUBLAS_OP_N;
constexpr cublasOperation_t transposed = CUBLAS_OP_T;

struct types {
  cudaDataType input;
  cudaDataType output;
  cudaDataType factors;
  cublasComputeType_t compute;
};

constexpr types all_types[] = {{CUDA_R_16F, CUDA_R_16F, CUDA_R_16F, CUBLAS_COMPUTE_16F},
                               {CUDA_R_16F, CUDA_R_16F, CUDA_R_32F, CUBLAS_COMPUTE_32F},
                               {CUDA_R_16F, CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F},
                               {CUDA_R_16BF, CUDA_R_16BF, CUDA_R_32F, CUBLAS_COMPUTE_32F},
                               {CUDA_R_16BF, CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F},
                               {CUDA_R_32F, CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32},
                               {CUDA_R_64F, CUDA_R_64F, CUDA_R_64F, CUBLAS_COMPUTE_64F}};

class products : public cublas_test {
 protected:
  void expect_gemm(const types& in, cublasOperation_t on_a, cublasOperation_t on_b, int m, int n, int k,
                   int batches, int padding, bool factors_on_device) {
    SCOPED_TRACE(::testing::Message() << "types " << in.input << ' ' << in.output << ", operations " << on_a
                                      << ' ' << on_b << ", sizes " << m << ' ' << n << ' ' << k);
    const matrices a = make(in.input, on_a == plain ? m : k, on_a == plain ? k : m, batches, padding);
    const matrices b = make(in.input, on_b == plain ? k : n, on_b == plain ? n : k, batches, padding);
    const matrices c = make(in.output, m, n, batches, padding);
    const scalar on_host[] = {{in.factors, 0.5}, {in.factors, -2}};
    const scalar* factors =
        factors_on_device ? static_cast<scalar*>(upload(on_host, sizeof on_host)) : on_host;
    BLAS(cublasSetPointerMode(handle,
                              factors_on_device ? CUBLAS_POINTER_MODE_DEVICE : CUBLAS_POINTER_MODE_HOST));
    BLAS(cublasGemmStridedBatchedEx(handle, on_a, on_b, m, n, k, factors, a.address, a.type, a.leading,
                                    a.step(), b.address, b.type, b.leading, b.step(), factors + 1, c.address,
                                    c.type, c.leading, c.step(), batches, in.compute, CUBLAS_GEMM_DEFAULT));
    EXPECT_EQ(download(c), reference(on_a, on_b, 0.5, a, b, -2, c));
  }

  template <class T>
  T** list(const matrices& batch) {
    T* addresses[] = {batch.as<T>(), batch.as<T>() + batch.step()};
    return static_cast<T**>(upload(addresses, sizeof addresses));
  }

  template <class T>
  void expect_typed_gemms(cudaDataType type, auto single, auto strided, auto listed) {
    const T alpha = 2.0;
    const T beta = 0.25;
    const matrices a = make(type, 5, 3, 2, 1);
    const matrices b = make(type, 4, 3, 2, 3);
    const matrices c[] = {make(type, 5, 4, 1, 2), make(type, 5, 4, 2, 2), make(type, 5, 4, 2, 2)};
    BLAS(single(handle, plain, transposed, 5, 4, 3, &alpha, a.as<T>(), 6, b.as<T>(), 7, &beta, c[0].as<T>(),
                7));
    BLAS(strided(handle, plain, transposed, 5, 4, 3, &alpha, a.as<T>(), 6, a.step(), b.as<T>(), 7, b.step(),
                 &beta, c[1].as<T>(), 7, c[1].step(), 2));
    BLAS(listed(handle, plain, transposed, 5, 4, 3, &alpha, list<T>(a), 6, list<T>(b), 7, &beta,
                list<T>(c[2]), 7, 2));
    for (const matrices& next : c)
      EXPECT_EQ(download(next), reference(plain, transposed, 2, a, b, 0.25, next));
  }
};

TEST_F(products, gemm_is_right_in_every_type_layout_and_tile) {
  for (const types& in : all_types) {
    for (const cublasOperation_t on_a : {plain, transposed}) {
      for (const cublasOperation_t on_b : {plain, transposed}) {
        expect_gemm(in, on_a, on_b, 1, 1, 1, 1, 0, false);
        expect_gemm(in, on_a, on_b, 7, 5, 21, 3, 3, true);    // whole packs, then single terms
        expect_gemm(in, on_a, on_b, 70, 2, 131, 1, 0, true);  // through the workspace
        expect_gemm(in, on_a, on_b, 33, 9, 136, 1, 0, false);
        expect_gemm(in, on_a, on_b, 3, 3, 0, 1, 0, false);
      }
    }
  }
}

TEST_F(products, each_typed_gemm_is_right) {
  expect_typed_gemms<__half>(CUDA_R_16F, cublasHgemm, cublasHgemmStridedBatched, cublasHgemmBatched);
  expect_typed_gemms<float>(CUDA_R_32F, cublasSgemm, cublasSgemmStridedBatched, cublasSgemmBatched);
  expect_typed_gemms<double>(CUDA_R_64F, cublasDgemm, cublasDgemmStridedBatched, cublasDgemmBatched);
}

TEST_F(products, a_factor_of_zero_keeps_its_matrices_unread) {
  const matrices a = make(CUDA_R_32F, 4, 4);
  matrices c = a;
  c.address = reinterpret_cast<void*>(allocate(16 * sizeof(float)));
  OK(cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(c.address), 0xff, 16 * sizeof(float), stream));
  BLAS(linear(a, a, c, 4));
  const float zero = 0;
  const float two = 2;
  BLAS(cublasSgemm(handle, plain, plain, 4, 4, 4, &zero, nullptr, 4, nullptr, 4, &two, c.as<float>(), 4));
  EXPECT_EQ(download(c), reference(transposed, plain, 2, a, a, 0, c));
}

TEST_F(products, a_result_is_the_same_bits_in_any_batch_and_with_any_workspace) {
  for (const cudaDataType type : {CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F}) {
    const matrices weights = make(type, 296, 40, 1, 0, 9973);
    const matrices tokens = make(type, 296, 12, 1, 0, 9973);
    const auto first_column = [&](int batch_size) {
      const matrices result = make(CUDA_R_32F, 40, 12);
      EXPECT_EQ(linear(weights, tokens, result, batch_size), CUBLAS_STATUS_SUCCESS);
      std::vector<double> values = download(result);
      values.resize(40);
      return values;
    };
    BLAS(cublasSetStream(handle, stream));
    const std::vector<double> alone = first_column(1);
    EXPECT_NEAR(alone[0], reference(transposed, plain, 1, weights, tokens, 0, make(CUDA_R_32F, 1, 1))[0],
                1e-4);
    for (const int batch_size : {2, 3, 8, 12}) EXPECT_EQ(first_column(batch_size), alone) << batch_size;
    BLAS(cublasSetWorkspace(handle, nullptr, 0));
    EXPECT_EQ(first_column(1), alone);
  }
}

TEST_F(products, gemv_follows_increments_of_either_sign) {
  const matrices a = make(CUDA_R_64F, 5, 3, 1, 1);
  const double alpha = 2;
  const double beta = -1;
  for (const cublasOperation_t operation : {plain, transposed}) {
    const int rows = operation == plain ? 5 : 3;
    const int terms = 8 - rows;
    const matrices x = make(CUDA_R_64F, 2, terms);
    const matrices y = make(CUDA_R_64F, 3, rows);
    BLAS(cublasDgemv(handle, operation, 5, 3, &alpha, a.as<double>(), 6, x.as<double>(), -2, &beta,
                     y.as<double>(), 3));
    std::vector<double> expected = y.values;
    for (int row = 0; row < rows; ++row) {
      expected[3 * row] *= beta;
      for (int i = 0; i < terms; ++i)
        expected[3 * row] += alpha * a.values[a.index(0, row, i, operation)] * x.values[2 * (terms - 1 - i)];
    }
    EXPECT_EQ(download(y), expected);
  }
}

TEST_F(products, dot_answers_on_the_host_or_on_the_device) {
  for (const cudaDataType type : {CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F}) {
    const cudaDataType execution = type == CUDA_R_64F ? type : CUDA_R_32F;
    const matrices x = make(type, 300, 1);
    const matrices y = make(type, 1, 300, 1, 1);
    const matrices on_device = make(type, 1, 1);
    const std::vector<double> expected = reference(transposed, transposed, 1, x, y, 0, on_device);
    scalar on_host(type, 0);
    BLAS(cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_HOST));
    BLAS(cublasDotEx(handle, 300, x.address, type, 1, y.address, type, 2, on_host.bytes, type, execution));
    EXPECT_EQ(value_at(on_host.bytes, type), expected[0]);
    BLAS(cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_DEVICE));
    BLAS(
        cublasDotEx(handle, 300, x.address, type, 1, y.address, type, 2, on_device.address, type, execution));
    EXPECT_EQ(download(on_device), expected);
  }
}

class matmul : public cublas_test {
 protected:
  cublasLtMatrixLayout_t layout(const matrices& of, cublasLtOrder_t order = CUBLASLT_ORDER_COL) {
    const bool flip = order == CUBLASLT_ORDER_ROW;
    const long long step = of.step();
    cublasLtMatrixLayout_t made = nullptr;
    cublasLtMatrixLayoutCreate(&made, of.type, flip ? of.columns : of.rows, flip ? of.rows : of.columns,
                               of.leading);
    cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_ORDER, &order, sizeof order);
    cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &of.batches,
                                     sizeof of.batches);
    cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &step, sizeof step);
    at_end([made] { cublasLtMatrixLayoutDestroy(made); });
    return made;
  }

  // PyTorch passes its cuBLAS handle too.
  cublasLtHandle_t light() { return reinterpret_cast<cublasLtHandle_t>(handle); }

  cublasLtMatmulDescOpaque_t how{};
};

double with_epilogue(cublasLtEpilogue_t epilogue, double x, double bias) {
  if ((epilogue & CUBLASLT_EPILOGUE_BIAS) != 0) x += bias;
  if ((epilogue & CUBLASLT_EPILOGUE_RELU) != 0) return std::max(x, 0.0);
  if ((epilogue & CUBLASLT_EPILOGUE_GELU) == 0) return x;
  return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

TEST_F(matmul, applies_each_epilogue_in_every_type) {
  for (const types& in : all_types) {
    for (const cublasLtEpilogue_t epilogue :
         {CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS, CUBLASLT_EPILOGUE_RELU,
          CUBLASLT_EPILOGUE_RELU_BIAS, CUBLASLT_EPILOGUE_GELU_BIAS}) {
      const matrices a = make(in.input, 16, 35, 2);
      const matrices b = make(in.input, 16, 3, 2);
      const matrices c = make(in.output, 35, 3, 2);
      const matrices d = make(in.output, 35, 3, 2);
      const matrices bias = make(in.output, 35, 1);
      const scalar one(in.factors, 1);
      BLAS(cublasLtMatmulDescInit(&how, in.compute, in.factors));
      BLAS(cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, sizeof epilogue));
      BLAS(cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias.address,
                                          sizeof(void*)));
      BLAS(cublasLtMatmul(light(), &how, &one, a.address, layout(a, CUBLASLT_ORDER_ROW), b.address, layout(b),
                          &one, c.address, layout(c), d.address, layout(d), nullptr, nullptr, 0, stream));
      const std::vector<double> expected =
          reference(transposed, plain, 1, a, b, 1, c,
                    [&](double x, int row) { return with_epilogue(epilogue, x, bias.values[row]); });
      const std::vector<double> result = download(d);
      const double error = in.output == CUDA_R_64F ? 1e-14 : in.output == CUDA_R_32F ? 1e-6 : 1e-2;
      for (std::size_t i = 0; i < result.size(); ++i) {
        ASSERT_NEAR(result[i], expected[i], epilogue == CUBLASLT_EPILOGUE_GELU_BIAS ? error : 0)
            << "types " << in.input << ' ' << in.output << ", epilogue " << epilogue;
      }
      EXPECT_EQ(download(c), c.values);
    }
  }
}

TEST_F(matmul, the_heuristic_stays_within_the_workspace_and_its_algorithm_needs_it) {
  const matrices a = make(CUDA_R_32F, 256, 8);
  const matrices b = make(CUDA_R_32F, 256, 2);
  const matrices c = make(CUDA_R_32F, 8, 2);
  const matrices workspace = make(CUDA_R_32F, 64, 1);
  cublasLtMatmulPreferenceOpaque_t preference{};
  BLAS(cublasLtMatmulPreferenceInit(&preference));
  BLAS(cublasLtMatmulDescInit(&how, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  BLAS(cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof transposed));
  cublasLtMatmulHeuristicResult_t best{};
  for (const std::uint64_t limit : {255, 256}) {
    int found = 0;
    BLAS(cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &limit,
                                              8));
    BLAS(cublasLtMatmulAlgoGetHeuristic(light(), &how, layout(a), layout(b), layout(c), layout(c),
                                        &preference, 1, &best, &found));
    EXPECT_EQ(found, 1);
    EXPECT_EQ(best.workspaceSize, limit == 256 ? 256 : 0);
  }
  const float one = 1;
  const auto multiply = [&](const matrices& right, std::size_t workspace_bytes) {
    return cublasLtMatmul(light(), &how, &one, a.address, layout(a), right.address, layout(right), &one,
                          c.address, layout(c), c.address, layout(c), &best.algo, workspace.address,
                          workspace_bytes, stream);
  };
  EXPECT_EQ(multiply(b, 255), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(multiply(a, 256), CUBLAS_STATUS_INVALID_VALUE);
  BLAS(multiply(b, 256));
  EXPECT_EQ(download(c), reference(transposed, plain, 1, a, b, 1, c));
  EXPECT_NE(download(workspace), workspace.values);
}

TEST_F(matmul, attributes_are_read_back_and_unknown_ones_refused) {
  BLAS(cublasLtMatmulDescInit(&how, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  std::size_t written = 0;
  int value = 0;
  BLAS(cublasLtMatmulDescGetAttribute(&how, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, &value, sizeof value,
                                      &written));
  EXPECT_EQ(value, CUBLAS_COMPUTE_32F);
  EXPECT_EQ(written, sizeof value);
  EXPECT_EQ(cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &value, sizeof value),
            CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(
      cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &written, sizeof written),
      CUBLAS_STATUS_NOT_SUPPORTED);
}

}  // namespace
}  // namespace medusa::testing
