// What is inside cuBLASLt's opaque descriptors.
#pragma once

#include <cublasLt.h>

#include <cstdint>

#include "emulator/cublas/errors.hpp"

namespace medusa::emulator::cublas {

struct layout {
  cudaDataType type;
  std::uint64_t rows;
  std::uint64_t columns;
  std::int64_t leading;
  std::int32_t order = CUBLASLT_ORDER_COL;
  std::int32_t batches = 1;
  std::int64_t batch_step = 0;
};

struct operation {
  cublasComputeType_t compute;
  cudaDataType scale;
  std::int32_t pointer_mode = CUBLASLT_POINTER_MODE_HOST;
  cublasOperation_t on_a = CUBLAS_OP_N;
  cublasOperation_t on_b = CUBLAS_OP_N;
  std::uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  std::int64_t bias_step = 0;
  std::int32_t bias_type = -1;  // that of the output
  std::int32_t multiprocessor_target = 0;
};

struct preference {
  std::uint64_t workspace_bytes = 0;
  std::uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::uint32_t alignments[4] = {256, 256, 256, 256};  // the kernels take any
};

template <class Contents, class Opaque>
Contents& inside(Opaque* descriptor) {
  static_assert(sizeof(Contents) <= sizeof(Opaque));
  return reinterpret_cast<Contents&>(present(descriptor, "a descriptor"));
}

}  // namespace medusa::emulator::cublas
