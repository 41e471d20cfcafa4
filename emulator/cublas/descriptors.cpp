// libcublasLt's calls that make descriptors, and set and get their attributes.
#include "emulator/cublas/descriptors.hpp"

#include <cstring>
#include <new>
#include <span>

using namespace medusa::emulator::cublas;

namespace {

template <class T>
std::span<std::byte> bytes_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

std::span<std::byte> find(cublasLtMatrixLayout_t descriptor, cublasLtMatrixLayoutAttribute_t attribute) {
  auto& of = inside<layout>(descriptor);
  switch (attribute) {
    case CUBLASLT_MATRIX_LAYOUT_TYPE: return bytes_of(of.type);
    case CUBLASLT_MATRIX_LAYOUT_ORDER: return bytes_of(of.order);
    case CUBLASLT_MATRIX_LAYOUT_ROWS: return bytes_of(of.rows);
    case CUBLASLT_MATRIX_LAYOUT_COLS: return bytes_of(of.columns);
    case CUBLASLT_MATRIX_LAYOUT_LD: return bytes_of(of.leading);
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return bytes_of(of.batches);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: return bytes_of(of.batch_step);
    default: refuse("attribute " + std::to_string(attribute));
  }
}

std::span<std::byte> find(cublasLtMatmulDesc_t descriptor, cublasLtMatmulDescAttributes_t attribute) {
  auto& of = inside<operation>(descriptor);
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_COMPUTE_TYPE: return bytes_of(of.compute);
    case CUBLASLT_MATMUL_DESC_SCALE_TYPE: return bytes_of(of.scale);
    case CUBLASLT_MATMUL_DESC_POINTER_MODE: return bytes_of(of.pointer_mode);
    case CUBLASLT_MATMUL_DESC_TRANSA: return bytes_of(of.on_a);
    case CUBLASLT_MATMUL_DESC_TRANSB: return bytes_of(of.on_b);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return bytes_of(of.epilogue);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return bytes_of(of.bias);
    case CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE: return bytes_of(of.bias_step);
    case CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE: return bytes_of(of.bias_type);
    case CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET: return bytes_of(of.multiprocessor_target);
    default: refuse("attribute " + std::to_string(attribute));
  }
}

std::span<std::byte> find(cublasLtMatmulPreference_t descriptor,
                          cublasLtMatmulPreferenceAttributes_t attribute) {
  auto& of = inside<preference>(descriptor);
  switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return bytes_of(of.workspace_bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return bytes_of(of.reductions);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return bytes_of(of.alignments[0]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return bytes_of(of.alignments[1]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return bytes_of(of.alignments[2]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return bytes_of(of.alignments[3]);
    default: refuse("attribute " + std::to_string(attribute));
  }
}

cublasStatus_t set(std::span<std::byte> attribute, const void* value, std::size_t bytes) {
  require(value != nullptr && bytes == attribute.size(), "the value is null, or not of the attribute's size");
  std::memcpy(attribute.data(), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

// With no room for the value, the caller asks for its size.
cublasStatus_t get(std::span<std::byte> attribute, void* value, std::size_t bytes, std::size_t* written) {
  require(bytes == 0 ? written != nullptr : value != nullptr && bytes == attribute.size(),
          "the output is null, or not of the attribute's size");
  if (bytes != 0) std::memcpy(value, attribute.data(), bytes);
  if (written != nullptr) *written = attribute.size();
  return CUBLAS_STATUS_SUCCESS;
}

template <class Contents, class Opaque>
cublasStatus_t initialize(Opaque* descriptor, std::size_t bytes, const Contents& contents) {
  if (bytes < sizeof contents) throw failure(CUBLAS_STATUS_ALLOC_FAILED, "the descriptor is too small");
  new (&inside<Contents>(descriptor)) Contents(contents);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Contents, class Opaque>
cublasStatus_t create(Opaque** created, const Contents& contents) {
  Opaque*& output = present(created, "the output");
  output = new Opaque;
  return initialize(output, sizeof(Opaque), contents);
}

}  // namespace

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* created, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) try {
  return create(created, layout{type, rows, columns, leading});
}
OR_REPORT

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t descriptor, size_t bytes,
                                                 cudaDataType type, uint64_t rows, uint64_t columns,
                                                 int64_t leading) try {
  return initialize(descriptor, bytes, layout{type, rows, columns, leading});
}
OR_REPORT

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* created, cublasComputeType_t compute,
                                        cudaDataType scale) try {
  return create(created, operation{compute, scale});
}
OR_REPORT

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t descriptor, size_t bytes,
                                               cublasComputeType_t compute, cudaDataType scale) try {
  return initialize(descriptor, bytes, operation{compute, scale});
}
OR_REPORT

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* created) try {
  return create(created, preference{});
}
OR_REPORT

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t descriptor,
                                                     size_t bytes) try {
  return initialize(descriptor, bytes, preference{});
}
OR_REPORT

#define DESCRIPTOR_CALLS(kind, Attribute)                                                            \
  cublasStatus_t kind##SetAttribute(kind##_t descriptor, Attribute which, const void* value,         \
                                    size_t bytes) try {                                              \
    return set(find(descriptor, which), value, bytes);                                               \
  }                                                                                                  \
  OR_REPORT                                                                                          \
  cublasStatus_t kind##GetAttribute(kind##_t descriptor, Attribute which, void* value, size_t bytes, \
                                    size_t* written) try {                                           \
    return get(find(descriptor, which), value, bytes, written);                                      \
  }                                                                                                  \
  OR_REPORT                                                                                          \
  cublasStatus_t kind##Destroy(kind##_t descriptor) {                                                \
    delete descriptor;                                                                               \
    return CUBLAS_STATUS_SUCCESS;                                                                    \
  }

DESCRIPTOR_CALLS(cublasLtMatrixLayout, cublasLtMatrixLayoutAttribute_t)
DESCRIPTOR_CALLS(cublasLtMatmulDesc, cublasLtMatmulDescAttributes_t)
DESCRIPTOR_CALLS(cublasLtMatmulPreference, cublasLtMatmulPreferenceAttributes_t)
