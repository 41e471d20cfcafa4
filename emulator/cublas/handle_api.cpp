// libcublas's calls that compute nothing.
#include "emulator/cublas/handle.hpp"
#include "emulator/cublas/library.hpp"

using namespace medusa::emulator::cublas;

namespace {

template <class T>
cublasStatus_t answer(T* output, T value) {
  present(output, "the output") = value;
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

const char* cublasGetStatusName(cublasStatus_t status) { return name_of(status); }
const char* cublasGetStatusString(cublasStatus_t status) { return name_of(status); }
size_t cublasGetCudartVersion() { return runtime_version(); }

cublasStatus_t cublasGetVersion(cublasHandle_t, int* version) try {
  return answer(version, library_version());
}
OR_REPORT

cublasStatus_t cublasGetProperty(libraryPropertyType type, int* value) try {
  return answer(value, property(type));
}
OR_REPORT

cublasStatus_t cublasCreate(cublasHandle_t* created) try {
  cublasHandle_t& output = present(created, "the output");
  output = reinterpret_cast<cublasHandle_t>(static_cast<light_handle*>(new handle));
  return CUBLAS_STATUS_SUCCESS;
}
OR_REPORT_AS(CUBLAS_STATUS_NOT_INITIALIZED)

cublasStatus_t cublasDestroy(cublasHandle_t given) try {
  handle::from(given).enter();
  delete &handle::from(given);
  return CUBLAS_STATUS_SUCCESS;
}
OR_REPORT

cublasStatus_t cublasSetStream(cublasHandle_t given, cudaStream_t stream) try {
  handle::from(given).stream = stream;
  handle::from(given).user_workspace.reset();
  return CUBLAS_STATUS_SUCCESS;
}
OR_REPORT

cublasStatus_t cublasSetWorkspace(cublasHandle_t given, void* workspace, size_t bytes) try {
  require(reinterpret_cast<std::uintptr_t>(workspace) % workspace_alignment == 0,
          "the workspace is not aligned to 256 bytes");
  handle::from(given).user_workspace.emplace(static_cast<std::byte*>(workspace),
                                             workspace != nullptr ? bytes : 0);
  return CUBLAS_STATUS_SUCCESS;
}
OR_REPORT

cublasStatus_t cublasSetPointerMode(cublasHandle_t given, cublasPointerMode_t mode) try {
  require(static_cast<unsigned>(mode) <= CUBLAS_POINTER_MODE_DEVICE, "there is no such pointer mode");
  return answer(&handle::from(given).pointer_mode, mode);
}
OR_REPORT

cublasStatus_t cublasSetMathMode(cublasHandle_t given, cublasMath_t mode) try {
  const unsigned kind = mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
  if (kind > CUBLAS_TF32_TENSOR_OP_MATH) refuse("math mode " + std::to_string(mode));
  return answer(&handle::from(given).math_mode, mode);
}
OR_REPORT

cublasStatus_t cublasSetAtomicsMode(cublasHandle_t given, cublasAtomicsMode_t mode) try {
  require(static_cast<unsigned>(mode) <= CUBLAS_ATOMICS_ALLOWED, "there is no such atomics mode");
  return answer(&handle::from(given).atomics_mode, mode);
}
OR_REPORT

cublasStatus_t cublasSetSmCountTarget(cublasHandle_t given, int count) try {
  require(count >= 0, "the count is negative");
  return answer(&handle::from(given).multiprocessor_target, count);
}
OR_REPORT

#define GETTER(name, member)                                                       \
  cublasStatus_t name(cublasHandle_t given, decltype(handle::member)* value) try { \
    return answer(value, handle::from(given).member);                              \
  }                                                                                \
  OR_REPORT

GETTER(cublasGetStream, stream)
GETTER(cublasGetPointerMode, pointer_mode)
GETTER(cublasGetMathMode, math_mode)
GETTER(cublasGetAtomicsMode, atomics_mode)
GETTER(cublasGetSmCountTarget, multiprocessor_target)
