// Matrices on the device with a copy on the host, and a reference product of the copies.
#pragma once

#include <cublasLt.h>
#include <cublas_v2.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "tests/contract/fixture.hpp"

#define BLAS(call) ASSERT_EQ(call, CUBLAS_STATUS_SUCCESS)

namespace medusa::testing {

inline std::size_t size_of(cudaDataType type) { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }

// A number in one of the four formats.
struct scalar {
  scalar(cudaDataType type, double value) {
    const auto store = [&](auto rounded) { std::memcpy(bytes, &rounded, sizeof rounded); };
    if (type == CUDA_R_16F) store(__double2half(value));
    if (type == CUDA_R_16BF) store(__double2bfloat16(value));
    if (type == CUDA_R_32F) store(static_cast<float>(value));
    if (type == CUDA_R_64F) store(value);
  }
  alignas(8) char bytes[8] = {};
};

inline double value_at(const void* bytes, cudaDataType type) {
  if (type == CUDA_R_16F) return __half2float(*static_cast<const __half*>(bytes));
  if (type == CUDA_R_16BF) return __bfloat162float(*static_cast<const __nv_bfloat16*>(bytes));
  return type == CUDA_R_32F ? *static_cast<const float*>(bytes) : *static_cast<const double*>(bytes);
}

inline double rounded(double value, cudaDataType type) { return value_at(scalar(type, value).bytes, type); }

// Column-major, with one matrix of the batch after another.
struct matrices {
  cudaDataType type;
  int rows;
  int columns;
  int leading;
  int batches;
  std::vector<double> values;
  void* address = nullptr;

  [[nodiscard]] long long step() const { return static_cast<long long>(leading) * columns; }
  [[nodiscard]] long long index(int batch, int row, int column, cublasOperation_t op = CUBLAS_OP_N) const {
    return batch * step() + (op == CUBLAS_OP_N ? column * leading + row : row * leading + column);
  }
  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(address);
  }
};

// All of c's memory after c = finish(alpha op(a) op(b) + beta c, row).
inline std::vector<double> reference(
    cublasOperation_t on_a, cublasOperation_t on_b, double alpha, const matrices& a, const matrices& b,
    double beta, const matrices& c,
    const std::function<double(double, int)>& finish = [](double x, int) { return x; }) {
  std::vector<double> result = c.values;
  for (int i = 0; i < c.batches * c.columns * c.rows; ++i) {
    const int row = i % c.rows;
    const int column = i / c.rows % c.columns;
    const int batch = i / c.rows / c.columns;
    double sum = 0;
    for (int term = 0; term < (on_a == CUBLAS_OP_N ? a.columns : a.rows); ++term)
      sum += a.values[a.index(batch, row, term, on_a)] * b.values[b.index(batch, term, column, on_b)];
    double& element = result[c.index(batch, row, column)];
    element = rounded(finish(alpha * sum + beta * element, row), c.type);
  }
  return result;
}

class cublas_test : public driver_test {
 protected:
  void SetUp() override {
    driver_test::SetUp();
    BLAS(cublasCreate(&handle));
    at_end([this] { cublasDestroy(handle); });
    BLAS(cublasSetStream(handle, stream));
  }

  // With the default `parts`, the values are quarters, so that sums are exact in any order.
  matrices make(cudaDataType type, int rows, int columns, int batches = 1, int padding = 0, int parts = 4) {
    matrices made{type, rows, columns, std::max(1, rows + padding), batches};
    std::string bytes;
    for (long long i = 0; i < made.step() * batches; ++i) {
      seed_ = seed_ * 1664525 + 1013904223;
      made.values.push_back(rounded((seed_ >> 8) % (2 * parts + 1) * 1.0 / parts - 1, type));
      bytes.append(scalar(type, made.values.back()).bytes, size_of(type));
    }
    made.address = upload(bytes.data(), bytes.size());
    return made;
  }

  void* upload(const void* data, std::size_t bytes) {
    const CUdeviceptr address = allocate(std::max<std::size_t>(bytes, 1));
    OK(cuMemcpyHtoDAsync(address, data, bytes, stream));
    OK(cuStreamSynchronize(stream));
    return reinterpret_cast<void*>(address);
  }

  std::vector<double> download(const matrices& from) {
    std::vector<char> bytes(from.values.size() * size_of(from.type));
    OK(cuStreamSynchronize(stream));
    OK(cuMemcpyDtoH(bytes.data(), reinterpret_cast<CUdeviceptr>(from.address), bytes.size()));
    std::vector<double> values;
    for (std::size_t at = 0; at < bytes.size(); at += size_of(from.type))
      values.push_back(value_at(&bytes[at], from.type));
    return values;
  }

  // c = a^T b, as in a linear layer, for the first `columns`.
  cublasStatus_t linear(const matrices& a, const matrices& b, const matrices& c, int columns) {
    const float one = 1;
    const float zero = 0;
    return cublasSgemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, c.rows, columns, a.rows, &one, a.address, a.type,
                         a.leading, b.address, b.type, b.leading, &zero, c.address, c.type, c.leading);
  }

  cublasHandle_t handle = nullptr;

 private:
  unsigned seed_ = 1;
};

}  // namespace medusa::testing
