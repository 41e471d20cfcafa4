#include "emulator/cublas/product.hpp"

#include <algorithm>
#include <climits>

#include "emulator/nccl/driver.hpp"

extern "C" const unsigned char emulator_cublas_ptx[];

namespace medusa::emulator::cublas {
namespace {

using nccl::driver;

// These are low so that a tiny model's decoding uses the workspace, as a large one's does on a GPU.
constexpr int least_slice_depth = 64;
constexpr int most_slices = 4;
constexpr int most_columns_to_split = 8;

std::int64_t tiles(std::int64_t size, int tile) { return (size + tile - 1) / tile; }

int slices_of(const product& of) { return std::clamp(of.depth / least_slice_depth, 1, most_slices); }

number number_of(cudaDataType type) {
  switch (type) {
    case CUDA_R_16F: return number::f16;
    case CUDA_R_16BF: return number::bf16;
    case CUDA_R_32F: return number::f32;
    case CUDA_R_64F: return number::f64;
    default: refuse("data type " + std::to_string(type));
  }
}

// The type of the factors, if this way of computing goes with the product's types.
number factors_of(const product& of, cublasComputeType_t compute) {
  const auto if_all_are = [&](number type) {
    if (of.input == type && of.output == type) return type;
    throw failure(CUBLAS_STATUS_NOT_SUPPORTED, "the compute type does not go with the matrices' types");
  };
  switch (compute) {
    case CUBLAS_COMPUTE_16F:
    case CUBLAS_COMPUTE_16F_PEDANTIC: return if_all_are(number::f16);
    case CUBLAS_COMPUTE_64F:
    case CUBLAS_COMPUTE_64F_PEDANTIC: return if_all_are(number::f64);
    case CUBLAS_COMPUTE_32F:
    case CUBLAS_COMPUTE_32F_PEDANTIC:
    case CUBLAS_COMPUTE_32F_FAST_16F:
    case CUBLAS_COMPUTE_32F_FAST_16BF:
    case CUBLAS_COMPUTE_32F_FAST_TF32:
      if (size_of(of.input) == 2 && (of.output == of.input || of.output == number::f32)) return number::f32;
      return if_all_are(number::f32);
    default: refuse("compute type " + std::to_string(compute));
  }
}

factor read_factor(const void* address, number type, bool on_device) {
  require(address != nullptr, "alpha or beta is null");
  if (on_device) return {.address = address};
  if (type == number::f16) return {.value = __half2float(*static_cast<const __half*>(address))};
  if (type == number::f32) return {.value = *static_cast<const float*>(address)};
  return {.value = *static_cast<const double*>(address)};
}

// Whether each of the matrix's lines of terms starts on a pack's boundary, and has no gaps.
bool has_packs(const product& of, const matrix& operand, std::int64_t term_step, std::int64_t line_step) {
  const auto starts = reinterpret_cast<std::uintptr_t>(operand.address) |
                      (line_step | operand.batch_step) * size_of(of.input);
  return !operand.listed && term_step == 1 && starts % pack_bytes == 0;
}

// The kernels are loaded at the first product, wherever in the program that is, and stay.
CUfunction find_kernel(number type, const std::string& variant) {
  static const CUlibrary library = [] {
    CUlibrary loaded = nullptr;
    driver().load_library(&loaded, emulator_cublas_ptx, nullptr, nullptr, 0, nullptr, nullptr, 0);
    return loaded;
  }();
  constexpr const char* prefixes[] = {"gemm_f16_", "gemm_bf16_", "gemm_f32_", "gemm_f64_"};
  CUkernel kernel = nullptr;
  CUfunction function = nullptr;
  driver().find_kernel(&kernel, library, (prefixes[static_cast<int>(type)] + variant).c_str());
  driver().kernel_function(&function, kernel);
  return function;
}

void launch_tiles(const std::string& variant, kernel_arguments& arguments, int rows, int columns, int slices,
                  CUstream stream) {
  const product& of = arguments.of;
  const std::int64_t each = tiles(of.rows, rows * lanes) * tiles(of.columns, columns);
  if (each > INT_MAX / of.batches) refuse("a product of this size");
  void* parameters[] = {&arguments};
  driver().launch_kernel(find_kernel(of.input, variant), each * of.batches, slices, 1, lanes, 1, 1, 0, stream,
                         parameters, nullptr);
}

}  // namespace

cublasStatus_t report_exception(const char* function, cublasStatus_t driver_failure) noexcept {
  try {
    throw;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "medusa emulator: %s: %s\n", function, error.what());
    const auto* const own = dynamic_cast<const failure*>(&error);
    return own != nullptr ? own->status() : driver_failure;
  }
}

std::size_t size_of(number type) { return type == number::f64 ? 8 : type == number::f32 ? 4 : 2; }

void set_types(product& of, cudaDataType a, cudaDataType b, cudaDataType c, cublasComputeType_t compute) {
  of.input = number_of(a);
  of.output = number_of(c);
  if (b != a) throw failure(CUBLAS_STATUS_NOT_SUPPORTED, "A and B have different types");
  of.factors = factors_of(of, compute);
}

void set_factors(product& of, const void* alpha, const void* beta, bool on_device) {
  of.alpha = read_factor(alpha, of.factors, on_device);
  of.beta = read_factor(beta, of.factors, on_device);
}

bool transposes(cublasOperation_t operation) {
  require(operation == CUBLAS_OP_N || operation == CUBLAS_OP_T || operation == CUBLAS_OP_C,
          "an operation is not N, T or C");
  return operation != CUBLAS_OP_N;
}

std::size_t workspace_wanted(const product& of) {
  if (slices_of(of) == 1 || of.batches != 1 || of.columns > most_columns_to_split) return 0;
  return std::max(size_of(of.input), sizeof(float)) * of.rows * of.columns * slices_of(of);
}

void launch(const product& of, void* workspace, CUstream stream) {
  if (of.rows == 0 || of.columns == 0 || of.batches == 0) return;
  kernel_arguments arguments{.of = of, .slice_sums = workspace, .slices = slices_of(of)};
  arguments.slice_depth = static_cast<int>(tiles(of.depth, arguments.slices * pack_bytes) * pack_bytes);
  arguments.packed = has_packs(of, of.a, of.a.column_step, of.rows > 1 ? of.a.row_step : 0) &&
                     has_packs(of, of.b, of.b.row_step, of.columns > 1 ? of.b.column_step : 0);
  const int rows = of.rows > lanes ? 2 : 1;
  const int columns = of.columns > 2 ? 4 : 1;
  launch_tiles(std::to_string(rows) + "x" + std::to_string(columns), arguments, rows, columns,
               workspace != nullptr ? arguments.slices : 1, stream);
  if (workspace != nullptr) launch_tiles("add_slices", arguments, 1, 1, 1, stream);
}

}  // namespace medusa::emulator::cublas
