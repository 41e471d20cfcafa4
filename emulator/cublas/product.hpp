// Checks and launches matrix products, for cuBLAS and cuBLASLt alike.
#pragma once

#include <cuda.h>

#include <cstddef>

#include "emulator/cublas/arguments.hpp"
#include "emulator/cublas/errors.hpp"

namespace medusa::emulator::cublas {

constexpr std::size_t workspace_alignment = 256;

[[nodiscard]] std::size_t size_of(number type);

// Sets the product's types, or throws if cuBLAS has no such combination or it is not emulated.
void set_types(product& of, cudaDataType a, cudaDataType b, cudaDataType c, cublasComputeType_t compute);

// Sets the factors, after the types. Those on the host are read now.
void set_factors(product& of, const void* alpha, const void* beta, bool on_device);

// Whether the operation transposes. It throws if it is none.
[[nodiscard]] bool transposes(cublasOperation_t operation);

// The workspace that the product would use, or 0 if it gains nothing from one.
[[nodiscard]] std::size_t workspace_wanted(const product& of);

// `workspace` is null, or has the size that the product wants.
void launch(const product& of, void* workspace, CUstream stream);

}  // namespace medusa::emulator::cublas
