// Matrix products, shaped for the PTX interpreter, whose cost is the number of instructions that a warp
// runs. Each lane has rows of its own and all lanes share columns, so there are no shuffles or barriers.
//
// The order of a sum depends on the depth alone. So an element is the same bits whatever the other
// sizes, the layout, the tile and the workspace are.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "emulator/cublas/arguments.hpp"

namespace medusa::emulator::cublas {
namespace {

using f16 = __half;
using bf16 = __nv_bfloat16;
using f32 = float;
using f64 = double;

template <class T>
using sum_of = std::conditional_t<std::is_same_v<T, f64>, f64, f32>;

template <class T>
constexpr int per_pack = pack_bytes / sizeof(T);

template <class T>
__device__ sum_of<T> load(const T* address) {
  if constexpr (std::is_same_v<T, bf16>) {
    return __uint_as_float(__bfloat16_as_ushort(__ldg(address)) << 16);
  } else {
    return static_cast<sum_of<T>>(__ldg(address));
  }
}

template <class T>
__device__ void load_pack(const T* address, sum_of<T>* numbers) {
  if constexpr (std::is_same_v<T, f64>) {
    const double2 pack = __ldg(reinterpret_cast<const double2*>(address));
    numbers[0] = pack.x;
    numbers[1] = pack.y;
  } else {
    const uint4 pack = __ldg(reinterpret_cast<const uint4*>(address));
    const unsigned words[] = {pack.x, pack.y, pack.z, pack.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, f32>) {
        numbers[i] = __uint_as_float(words[i]);
      } else if constexpr (std::is_same_v<T, bf16>) {
        numbers[2 * i] = __uint_as_float(words[i] << 16);
        numbers[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000);
      } else {
        numbers[2 * i] = __half2float(__ushort_as_half(words[i] & 0xffff));
        numbers[2 * i + 1] = __half2float(__ushort_as_half(words[i] >> 16));
      }
    }
  }
}

template <class T>
__device__ T* element(const matrix& of, int batch, int row, int column) {
  const void* first = of.listed ? static_cast<const void* const*>(of.address)[batch] : of.address;
  return static_cast<T*>(const_cast<void*>(first)) + batch * of.batch_step + row * of.row_step +
         column * of.column_step;
}

template <class Sum>
__device__ Sum value_of(const factor& given, number type) {
  if (given.address == nullptr) return static_cast<Sum>(given.value);
  return type == number::f16 ? load(static_cast<const f16*>(given.address))
                             : load(static_cast<const Sum*>(given.address));
}

// The approximation that cuBLASLt documents.
template <class Sum>
__device__ __noinline__ Sum gelu(Sum x) {
  return Sum{0.5} * x * (1 + tanh(Sum{0.7978845608028654} * (x + Sum{0.044715} * x * x * x)));
}

template <class Output, class Sum>
__device__ void finish_as(const product& p, int batch, int row, int column, Sum sum, Sum alpha, Sum beta) {
  Sum result = fma(alpha, sum, Sum{0});
  if (beta != 0) result = fma(beta, Sum{*element<Output>(p.c, batch, row, column)}, result);
  if (p.bias.address != nullptr) result += load(element<Output>(p.bias, batch, row, 0));
  if (p.activate == activation::relu && result < 0) result = 0;
  if (p.activate == activation::gelu) result = gelu(result);
  *element<Output>(p.d, batch, row, column) = static_cast<Output>(result);
}

template <class T, class Sum>
__device__ void finish(const product& p, int batch, int row, int column, Sum sum, Sum alpha, Sum beta) {
  if (std::is_same_v<T, Sum> || p.output != p.input) {
    finish_as<Sum>(p, batch, row, column, sum, alpha, beta);
  } else {
    finish_as<T>(p, batch, row, column, sum, alpha, beta);
  }
}

template <class Sum>
__device__ Sum* slice_sum(const kernel_arguments& k, int slice, int batch, int row, int column) {
  const size_t matrix_index = static_cast<size_t>(slice) * k.of.batches + batch;
  return static_cast<Sum*>(k.slice_sums) + (matrix_index * k.of.columns + column) * k.of.rows + row;
}

// Adds `depth` terms to each sum, and moves the pointers past them.
template <class T, int Rows, int Columns>
__device__ void add_terms(const kernel_arguments& k, int depth, const T* (&a)[Rows], const T* (&b)[Columns],
                          sum_of<T> (&sums)[Rows][Columns]) {
#pragma unroll 1
  for (; k.packed && depth >= per_pack<T>; depth -= per_pack<T>) {
    sum_of<T> left[Rows][per_pack<T>];
#pragma unroll
    for (int r = 0; r < Rows; a[r++] += per_pack<T>) load_pack(a[r], left[r]);
#pragma unroll
    for (int c = 0; c < Columns; b[c++] += per_pack<T>) {
      sum_of<T> right[per_pack<T>];
      load_pack(b[c], right);
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
#pragma unroll
        for (int i = 0; i < per_pack<T>; ++i) sums[r][c] = fma(left[r][i], right[i], sums[r][c]);
      }
    }
  }
#pragma unroll 1
  for (; depth > 0; --depth) {
    sum_of<T> left[Rows];
#pragma unroll
    for (int r = 0; r < Rows; a[r++] += k.of.a.column_step) left[r] = load(a[r]);
#pragma unroll
    for (int c = 0; c < Columns; b[c++] += k.of.b.row_step) {
      const sum_of<T> right = load(b[c]);
#pragma unroll
      for (int r = 0; r < Rows; ++r) sums[r][c] = fma(left[r], right, sums[r][c]);
    }
  }
}

// A lane computes Rows x Columns elements. A tile that hangs over an edge repeats the last row or column.
// Grid: batches x tiles of rows x tiles of columns, and the slices if they have blocks of their own.
template <class T, int Rows, int Columns>
__device__ void multiply(const kernel_arguments& k) {
  using Sum = sum_of<T>;
  const product& p = k.of;
  const unsigned column_tiles = (p.columns - 1) / Columns + 1;
  const unsigned row_tiles = (p.rows - 1) / (Rows * lanes) + 1;
  const int first_column = blockIdx.x % column_tiles * Columns;
  const int first_row = blockIdx.x / column_tiles % row_tiles * Rows * lanes + threadIdx.x;
  const int batch = blockIdx.x / column_tiles / row_tiles;
  const Sum alpha = value_of<Sum>(p.alpha, p.factors);

  Sum totals[Rows][Columns] = {};
  if (alpha != 0 && p.depth > 0) {
    int done = blockIdx.y * k.slice_depth;
    const T* a[Rows];
    const T* b[Columns];
#pragma unroll
    for (int r = 0; r < Rows; ++r)
      a[r] = element<T>(p.a, batch, min(first_row + r * lanes, p.rows - 1), done);
#pragma unroll
    for (int c = 0; c < Columns; ++c)
      b[c] = element<T>(p.b, batch, done, min(first_column + c, p.columns - 1));
#pragma unroll 1
    for (unsigned slice = 0; slice < k.slices; slice += gridDim.y, done += k.slice_depth) {
      Sum sums[Rows][Columns] = {};
      add_terms(k, min(k.slice_depth, p.depth - done), a, b, sums);
#pragma unroll
      for (int i = 0; i < Rows * Columns; ++i) totals[i % Rows][i / Rows] += sums[i % Rows][i / Rows];
    }
  }

  const Sum beta = value_of<Sum>(p.beta, p.factors);
#pragma unroll
  for (int i = 0; i < Rows * Columns; ++i) {
    const int row = first_row + i % Rows * lanes;
    const int column = first_column + i / Rows;
    if (row >= p.rows || column >= p.columns) continue;
    if (k.slice_sums != nullptr) {
      *slice_sum<Sum>(k, blockIdx.y, batch, row, column) = totals[i % Rows][i / Rows];
    } else {
      finish<T>(p, batch, row, column, totals[i % Rows][i / Rows], alpha, beta);
    }
  }
}

// Grid: batches x columns x tiles of rows.
template <class T>
__device__ void add_slices(const kernel_arguments& k) {
  using Sum = sum_of<T>;
  const product& p = k.of;
  const unsigned row_tiles = (p.rows - 1) / lanes + 1;
  const int row = blockIdx.x % row_tiles * lanes + threadIdx.x;
  const int column = blockIdx.x / row_tiles % p.columns;
  const int batch = blockIdx.x / row_tiles / p.columns;
  if (row >= p.rows) return;
  Sum total = 0;
#pragma unroll 1
  for (int slice = 0; slice < k.slices; ++slice) total += *slice_sum<Sum>(k, slice, batch, row, column);
  finish<T>(p, batch, row, column, total, value_of<Sum>(p.alpha, p.factors),
            value_of<Sum>(p.beta, p.factors));
}

}  // namespace

#define KERNEL(name) extern "C" __global__ void __launch_bounds__(lanes) name(const kernel_arguments k)

#define KERNELS(type)                                    \
  KERNEL(gemm_##type##_1x1) { multiply<type, 1, 1>(k); } \
  KERNEL(gemm_##type##_1x4) { multiply<type, 1, 4>(k); } \
  KERNEL(gemm_##type##_2x1) { multiply<type, 2, 1>(k); } \
  KERNEL(gemm_##type##_2x4) { multiply<type, 2, 4>(k); } \
  KERNEL(gemm_##type##_add_slices) { add_slices<type>(k); }

KERNELS(f16)
KERNELS(bf16)
KERNELS(f32)
KERNELS(f64)

}  // namespace medusa::emulator::cublas
