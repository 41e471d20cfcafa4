// libcublas's gemm, gemv and dot, each as one kind of product.
#include <algorithm>

#include "emulator/cublas/handle.hpp"

using namespace medusa::emulator::cublas;

namespace {

// A column-major matrix, or a batch of them, as the caller gives it.
struct operand {
  const void* address;
  cudaDataType type;
  int leading;
  long long batch_step = 0;
};

struct batching {
  int count = 1;
  bool listed = false;
};

cublasComputeType_t compute_in(cudaDataType type) {
  if (type == CUDA_R_16F) return CUBLAS_COMPUTE_16F;
  return type == CUDA_R_64F ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
}

// `rows` and `columns` are those after the operation.
matrix matrix_of(const operand& given, cublasOperation_t operation, int rows, int columns,
                 bool listed = false) {
  const bool transposed = transposes(operation);
  require(given.leading >= std::max(1, transposed ? columns : rows), "a leading dimension is too small");
  return {given.address, transposed ? given.leading : 1, transposed ? 1 : given.leading, given.batch_step,
          listed};
}

// With a negative step, the first element is the last in memory.
matrix column_of(const void* address, number type, int size, std::int64_t step) {
  const std::int64_t first = step < 0 && size > 0 ? (1 - size) * step : 0;
  return {.address = static_cast<const std::byte*>(address) + first * size_of(type), .row_step = step};
}

cublasStatus_t gemm(cublasHandle_t given, cublasOperation_t on_a, cublasOperation_t on_b, int m, int n, int k,
                    const void* alpha, const operand& a, const operand& b, const void* beta, const operand& c,
                    cublasComputeType_t compute, batching batches = {}) {
  handle& state = handle::from(given);
  require(m >= 0 && n >= 0 && k >= 0 && batches.count >= 0, "a size is negative");
  product of{.rows = m, .columns = n, .depth = k, .batches = batches.count};
  of.a = matrix_of(a, on_a, m, k, batches.listed);
  of.b = matrix_of(b, on_b, k, n, batches.listed);
  of.c = of.d = matrix_of(c, CUBLAS_OP_N, m, n, batches.listed);
  set_types(of, a.type, b.type, c.type, compute);
  set_factors(of, alpha, beta, state.pointer_mode == CUBLAS_POINTER_MODE_DEVICE);
  state.run(of);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t gemv(cublasHandle_t given, cublasOperation_t operation, int m, int n, const void* alpha,
                    const operand& a, const void* x, int x_step, const void* beta, void* y, int y_step) {
  handle& state = handle::from(given);
  require(m >= 0 && n >= 0, "a size is negative");
  require(x_step != 0 && y_step != 0, "an increment is 0");
  product of{.rows = transposes(operation) ? n : m, .columns = 1, .depth = transposes(operation) ? m : n};
  set_types(of, a.type, a.type, a.type, compute_in(a.type));
  set_factors(of, alpha, beta, state.pointer_mode == CUBLAS_POINTER_MODE_DEVICE);
  of.a = matrix_of(a, operation, of.rows, of.depth);
  of.b = column_of(x, of.input, of.depth, x_step);
  of.c = of.d = column_of(y, of.output, of.rows, y_step);
  // Unlike gemm, BLAS's gemv leaves y alone when there are no terms.
  if (of.depth > 0) state.run(of);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t dot(cublasHandle_t given, int n, const void* x, int x_step, const void* y, int y_step,
                   void* result, cudaDataType type) {
  handle& state = handle::from(given);
  require(result != nullptr, "the result is null");
  product of{
      .d = {.address = result}, .alpha = {.value = 1}, .rows = 1, .columns = 1, .depth = std::max(n, 0)};
  set_types(of, type, type, type, type == CUDA_R_64F ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F);
  of.a = column_of(x, of.input, n, x_step);
  std::swap(of.a.row_step, of.a.column_step);
  of.b = column_of(y, of.input, n, y_step);
  if (state.pointer_mode == CUBLAS_POINTER_MODE_DEVICE) {
    state.run(of);
  } else {
    state.run_to_host(of, result);
  }
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type.
#define SHAPE cublasHandle_t given, cublasOperation_t on_a, cublasOperation_t on_b, int m, int n, int k
#define GEMM(...) gemm(given, on_a, on_b, m, n, k, __VA_ARGS__)

#define GEMMS(letter, plain, T, type)                                                                        \
  cublasStatus_t plain(SHAPE, const T* alpha, const T* a, int lda, const T* b, int ldb, const T* beta, T* c, \
                       int ldc) try {                                                                        \
    return GEMM(alpha, {a, type, lda}, {b, type, ldb}, beta, {c, type, ldc}, compute_in(type));              \
  }                                                                                                          \
  OR_REPORT                                                                                                  \
  cublasStatus_t cublas##letter##gemmBatched(SHAPE, const T* alpha, const T* const a[], int lda,             \
                                             const T* const b[], int ldb, const T* beta, T* const c[],       \
                                             int ldc, int count) try {                                       \
    return GEMM(alpha, {a, type, lda}, {b, type, ldb}, beta, {c, type, ldc}, compute_in(type),               \
                {count, true});                                                                              \
  }                                                                                                          \
  OR_REPORT                                                                                                  \
  cublasStatus_t cublas##letter##gemmStridedBatched(                                                         \
      SHAPE, const T* alpha, const T* a, int lda, long long a_step, const T* b, int ldb, long long b_step,   \
      const T* beta, T* c, int ldc, long long c_step, int count) try {                                       \
    return GEMM(alpha, {a, type, lda, a_step}, {b, type, ldb, b_step}, beta, {c, type, ldc, c_step},         \
                compute_in(type), {count});                                                                  \
  }                                                                                                          \
  OR_REPORT

#define VECTOR_PRODUCTS(letter, T, type)                                                               \
  cublasStatus_t cublas##letter##gemv(cublasHandle_t given, cublasOperation_t operation, int m, int n, \
                                      const T* alpha, const T* a, int lda, const T* x, int x_step,     \
                                      const T* beta, T* y, int y_step) try {                           \
    return gemv(given, operation, m, n, alpha, {a, type, lda}, x, x_step, beta, y, y_step);            \
  }                                                                                                    \
  OR_REPORT                                                                                            \
  cublasStatus_t cublas##letter##dot(cublasHandle_t given, int n, const T* x, int x_step, const T* y,  \
                                     int y_step, T* result) try {                                      \
    return dot(given, n, x, x_step, y, y_step, result, type);                                          \
  }                                                                                                    \
  OR_REPORT
// NOLINTEND(bugprone-macro-parentheses)

GEMMS(H, cublasHgemm, __half, CUDA_R_16F)
GEMMS(S, cublasSgemm, float, CUDA_R_32F)
GEMMS(D, cublasDgemm, double, CUDA_R_64F)
VECTOR_PRODUCTS(S, float, CUDA_R_32F)
VECTOR_PRODUCTS(D, double, CUDA_R_64F)

cublasStatus_t cublasSgemmEx(SHAPE, const float* alpha, const void* a, cudaDataType a_type, int lda,
                             const void* b, cudaDataType b_type, int ldb, const float* beta, void* c,
                             cudaDataType c_type, int ldc) try {
  return GEMM(alpha, {a, a_type, lda}, {b, b_type, ldb}, beta, {c, c_type, ldc}, CUBLAS_COMPUTE_32F);
}
OR_REPORT

cublasStatus_t cublasGemmEx(SHAPE, const void* alpha, const void* a, cudaDataType a_type, int lda,
                            const void* b, cudaDataType b_type, int ldb, const void* beta, void* c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute, cublasGemmAlgo_t) try {
  return GEMM(alpha, {a, a_type, lda}, {b, b_type, ldb}, beta, {c, c_type, ldc}, compute);
}
OR_REPORT

cublasStatus_t cublasGemmBatchedEx(SHAPE, const void* alpha, const void* const a[], cudaDataType a_type,
                                   int lda, const void* const b[], cudaDataType b_type, int ldb,
                                   const void* beta, void* const c[], cudaDataType c_type, int ldc, int count,
                                   cublasComputeType_t compute, cublasGemmAlgo_t) try {
  return GEMM(alpha, {a, a_type, lda}, {b, b_type, ldb}, beta, {c, c_type, ldc}, compute, {count, true});
}
OR_REPORT

cublasStatus_t cublasGemmStridedBatchedEx(SHAPE, const void* alpha, const void* a, cudaDataType a_type,
                                          int lda, long long a_step, const void* b, cudaDataType b_type,
                                          int ldb, long long b_step, const void* beta, void* c,
                                          cudaDataType c_type, int ldc, long long c_step, int count,
                                          cublasComputeType_t compute, cublasGemmAlgo_t) try {
  return GEMM(alpha, {a, a_type, lda, a_step}, {b, b_type, ldb, b_step}, beta, {c, c_type, ldc, c_step},
              compute, {count});
}
OR_REPORT

cublasStatus_t cublasDotEx(cublasHandle_t given, int n, const void* x, cudaDataType x_type, int x_step,
                           const void* y, cudaDataType y_type, int y_step, void* result,
                           cudaDataType result_type, cudaDataType execution) try {
  if (y_type != x_type || result_type != x_type || execution != (x_type == CUDA_R_64F ? x_type : CUDA_R_32F))
    refuse("this combination of types");
  return dot(given, n, x, x_step, y, y_step, result, x_type);
}
OR_REPORT
