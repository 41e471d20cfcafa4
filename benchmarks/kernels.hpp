// The kernels of the synthetic graphs: one layer of a model, with arguments of the sizes that PyTorch,
// cuBLAS and FlashAttention pass. The median is 100 bytes.
#pragma once

// name, bytes of arguments, how many of them are an unused array at their end
#define MEDUSA_BENCH_KERNELS(KERNEL) \
  KERNEL(quantize, 24, 0)            \
  KERNEL(activate, 32, 0)            \
  KERNEL(reduce, 40, 0)              \
  KERNEL(normalize, 56, 0)           \
  KERNEL(store_keys, 88, 0)          \
  KERNEL(rotate, 96, 0)              \
  KERNEL(combine, 104, 0)            \
  KERNEL(narrow_gemm, 360, 32)       \
  KERNEL(wide_gemm, 360, 32)         \
  KERNEL(elementwise, 648, 440)      \
  KERNEL(attend, 720, 64)
