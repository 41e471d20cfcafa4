// What the host passes to the kernels.
#pragma once

#include <cstdint>

namespace medusa::emulator::cublas {

constexpr int lanes = 32;
constexpr int pack_bytes = 16;

enum class number : int { f16, bf16, f32, f64 };
enum class activation : int { none, relu, gelu };

// Element (i, j) of matrix b is `b * batch_step + i * row_step + j * column_step` elements from the
// address. If `listed`, the address is that of an array with each matrix's own.
struct matrix {
  const void* address = nullptr;
  std::int64_t row_step = 0;
  std::int64_t column_step = 0;
  std::int64_t batch_step = 0;
  bool listed = false;
};

// The value, unless there is an address on the device.
struct factor {
  double value = 0;
  const void* address = nullptr;
};

// d = activate(alpha a b + beta c + bias), where a is rows x depth and b is depth x columns.
struct product {
  matrix a, b, c, d, bias;
  factor alpha, beta;
  int rows = 0;
  int columns = 0;
  int depth = 0;
  int batches = 1;
  number input = number::f32;
  number output = number::f32;
  number factors = number::f32;
  activation activate = activation::none;
};

// A sum is taken slice by slice, each from its first term to its last.
struct kernel_arguments {
  product of;
  void* slice_sums = nullptr;  // if set, each slice has a block of its own, and leaves its sum here
  int slices = 1;
  int slice_depth = 0;
  bool packed = false;  // a's rows and b's columns can be read a pack at a time
};

}  // namespace medusa::emulator::cublas
