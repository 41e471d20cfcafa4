// libcublasLt's handle, heuristic and product.
#include <algorithm>
#include <climits>

#include "emulator/cublas/descriptors.hpp"
#include "emulator/cublas/handle.hpp"
#include "emulator/cublas/library.hpp"

using namespace medusa::emulator::cublas;

namespace {

// The first word of a cublasLtMatmulAlgo_t.
enum algorithm : std::uint64_t { in_one_pass = 0x6c7401, through_workspace };

struct sized_matrix {
  matrix elements;
  int rows;
  int columns;
};

sized_matrix matrix_of(const layout& given, cublasOperation_t applied, int batches) {
  const bool by_rows = given.order == CUBLASLT_ORDER_ROW;
  if (!by_rows && given.order != CUBLASLT_ORDER_COL) refuse("order " + std::to_string(given.order));
  if (std::max(given.rows, given.columns) > INT_MAX) refuse("a matrix of this size");
  const auto rows = static_cast<int>(given.rows);
  const auto columns = static_cast<int>(given.columns);
  require(given.leading >= (by_rows ? columns : rows), "a leading dimension is too small");
  require(given.batches == batches && batches >= 0, "the batch counts differ, or are negative");
  const std::int64_t row_step = by_rows ? given.leading : 1;
  const std::int64_t column_step = by_rows ? 1 : given.leading;
  if (transposes(applied)) return {{nullptr, column_step, row_step, given.batch_step}, columns, rows};
  return {{nullptr, row_step, column_step, given.batch_step}, rows, columns};
}

bool has_bias(const operation& how) { return (how.epilogue & CUBLASLT_EPILOGUE_BIAS) != 0; }

void set_epilogue(product& of, const operation& how, const layout& d) {
  switch (how.epilogue) {
    case CUBLASLT_EPILOGUE_DEFAULT: return;
    case CUBLASLT_EPILOGUE_BIAS: break;
    case CUBLASLT_EPILOGUE_RELU:
    case CUBLASLT_EPILOGUE_RELU_BIAS: of.activate = activation::relu; break;
    case CUBLASLT_EPILOGUE_GELU:
    case CUBLASLT_EPILOGUE_GELU_BIAS: of.activate = activation::gelu; break;
    default: refuse("epilogue " + std::to_string(how.epilogue));
  }
  if (d.order != CUBLASLT_ORDER_COL) refuse("an epilogue with a row-major result");
  if (how.bias_type != -1 && how.bias_type != d.type) refuse("a bias of another type than the result");
  if (has_bias(how)) of.bias = {.address = how.bias, .row_step = 1, .batch_step = how.bias_step};
}

// All of a product but its factors and the addresses of its matrices.
product describe(const operation& how, const layout& a, const layout& b, const layout& c, const layout& d) {
  const sized_matrix left = matrix_of(a, how.on_a, d.batches);
  const sized_matrix right = matrix_of(b, how.on_b, d.batches);
  const sized_matrix added = matrix_of(c, CUBLAS_OP_N, d.batches);
  const sized_matrix result = matrix_of(d, CUBLAS_OP_N, d.batches);
  require(left.columns == right.rows && left.rows == result.rows && right.columns == result.columns &&
              added.rows == result.rows && added.columns == result.columns,
          "the matrices' sizes do not fit together");
  product of{.a = left.elements,
             .b = right.elements,
             .c = added.elements,
             .d = result.elements,
             .rows = result.rows,
             .columns = result.columns,
             .depth = left.columns,
             .batches = d.batches};
  if (c.type != d.type) refuse("a C of another type than D");
  set_types(of, a.type, b.type, d.type, how.compute);
  constexpr cudaDataType types[] = {CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F};
  require(how.scale == types[static_cast<int>(of.factors)],
          "the scale type does not go with the compute type");
  if (how.pointer_mode != CUBLASLT_POINTER_MODE_HOST && how.pointer_mode != CUBLASLT_POINTER_MODE_DEVICE)
    refuse("pointer mode " + std::to_string(how.pointer_mode));
  set_epilogue(of, how, d);
  return of;
}

product describe(cublasLtMatmulDesc_t how, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                 cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d) {
  return describe(inside<operation>(how), inside<layout>(a), inside<layout>(b), inside<layout>(c),
                  inside<layout>(d));
}

bool uses_workspace(const product& of, const cublasLtMatmulAlgo_t* chosen, std::size_t available) {
  const std::size_t wanted = workspace_wanted(of);
  if (chosen == nullptr) return wanted != 0 && wanted <= available;
  if (chosen->data[0] == in_one_pass) return false;
  require(chosen->data[0] == through_workspace, "the algorithm is not one that the heuristic gave");
  require(wanted <= available, "the workspace is too small for the algorithm");
  return wanted != 0;
}

}  // namespace

const char* cublasLtGetStatusName(cublasStatus_t status) { return name_of(status); }
const char* cublasLtGetStatusString(cublasStatus_t status) { return name_of(status); }
size_t cublasLtGetVersion() { return library_version(); }
size_t cublasLtGetCudartVersion() { return runtime_version(); }

cublasStatus_t cublasLtGetProperty(libraryPropertyType type, int* value) try {
  present(value, "the output") = property(type);
  return CUBLAS_STATUS_SUCCESS;
}
OR_REPORT

cublasStatus_t cublasLtCreate(cublasLtHandle_t* created) try {
  cublasLtHandle_t& output = present(created, "the output");
  output = reinterpret_cast<cublasLtHandle_t>(new light_handle);
  return CUBLAS_STATUS_SUCCESS;
}
OR_REPORT_AS(CUBLAS_STATUS_NOT_INITIALIZED)

cublasStatus_t cublasLtDestroy(cublasLtHandle_t given) try {
  delete &light_handle::from(given);
  return CUBLAS_STATUS_SUCCESS;
}
OR_REPORT

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t given, cublasLtMatmulDesc_t how,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preferred, int room,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) try {
  light_handle::from(given).enter();
  int& count = present(found, "the count") = 0;
  require(room > 0 && results != nullptr, "there is no room for results");
  const product of = describe(how, a, b, c, d);
  const auto& limits = inside<preference>(preferred);
  if ((limits.reductions & CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) != 0 &&
      uses_workspace(of, nullptr, limits.workspace_bytes))
    results[count++] = {
        .algo = {{through_workspace}}, .workspaceSize = workspace_wanted(of), .wavesCount = 1};
  if (count < room) results[count++] = {.algo = {{in_one_pass}}, .wavesCount = 1};
  for (int unused = count; unused < room; ++unused) results[unused] = {.state = CUBLAS_STATUS_NOT_SUPPORTED};
  return CUBLAS_STATUS_SUCCESS;
}
OR_REPORT

cublasStatus_t cublasLtMatmul(cublasLtHandle_t given, cublasLtMatmulDesc_t how, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* chosen, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) try {
  light_handle::from(given).enter();
  product of = describe(how, a_layout, b_layout, c_layout, d_layout);
  const auto& settings = inside<operation>(how);
  set_factors(of, alpha, beta, settings.pointer_mode == CUBLASLT_POINTER_MODE_DEVICE);
  require(!has_bias(settings) || settings.bias != nullptr,
          "the epilogue has a bias, and its pointer is null");
  require(reinterpret_cast<std::uintptr_t>(workspace) % workspace_alignment == 0,
          "the workspace is not aligned to 256 bytes");
  require(workspace != nullptr || workspace_bytes == 0, "the workspace is null");
  of.a.address = a;
  of.b.address = b;
  of.c.address = c;
  of.d.address = d;
  launch(of, uses_workspace(of, chosen, workspace_bytes) ? workspace : nullptr, stream);
  return CUBLAS_STATUS_SUCCESS;
}
OR_REPORT
