// What both libraries say about themselves.
#pragma once

#include "emulator/cublas/errors.hpp"

// Each library is linked with a definition of its own.
extern "C" const int emulator_cublas_major;

namespace medusa::emulator::cublas {

inline int minor_version() { return emulator_cublas_major == 12 ? 9 : 0; }
inline int library_version() { return emulator_cublas_major * 10000 + minor_version() * 100; }
inline int runtime_version() { return emulator_cublas_major * 1000 + minor_version() * 10; }

inline int property(libraryPropertyType type) {
  require(type == MAJOR_VERSION || type == MINOR_VERSION || type == PATCH_LEVEL, "there is no such property");
  return type == MAJOR_VERSION ? emulator_cublas_major : type == MINOR_VERSION ? minor_version() : 0;
}

inline const char* name_of(cublasStatus_t status) {
  switch (status) {
#define NAME(value) \
  case value: return #value
    NAME(CUBLAS_STATUS_SUCCESS);
    NAME(CUBLAS_STATUS_NOT_INITIALIZED);
    NAME(CUBLAS_STATUS_ALLOC_FAILED);
    NAME(CUBLAS_STATUS_INVALID_VALUE);
    NAME(CUBLAS_STATUS_ARCH_MISMATCH);
    NAME(CUBLAS_STATUS_MAPPING_ERROR);
    NAME(CUBLAS_STATUS_EXECUTION_FAILED);
    NAME(CUBLAS_STATUS_INTERNAL_ERROR);
    NAME(CUBLAS_STATUS_NOT_SUPPORTED);
    NAME(CUBLAS_STATUS_LICENSE_ERROR);
#undef NAME
  }
  return "an unknown cuBLAS status";
}

}  // namespace medusa::emulator::cublas
