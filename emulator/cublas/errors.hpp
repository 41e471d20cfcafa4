// Calls fail by throwing. The entry point prints why, and returns the status.
#pragma once

#include <cublas_v2.h>

#include <cstdio>
#include <stdexcept>
#include <string>

namespace medusa::emulator::cublas {

class failure : public std::runtime_error {
 public:
  failure(cublasStatus_t status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] cublasStatus_t status() const { return status_; }

 private:
  cublasStatus_t status_;
};

inline void require(bool condition, const char* complaint) {
  if (!condition) throw failure(CUBLAS_STATUS_INVALID_VALUE, complaint);
}

[[noreturn]] inline void refuse(const std::string& what) {
  throw failure(CUBLAS_STATUS_NOT_SUPPORTED, what + " is not emulated");
}

template <class T>
T& present(T* pointer, const char* name) {
  if (pointer == nullptr) throw failure(CUBLAS_STATUS_INVALID_VALUE, std::string(name) + " is null");
  return *pointer;
}

// Prints the exception that is being handled. One that has no status of its own is the driver's.
cublasStatus_t report_exception(const char* function, cublasStatus_t driver_failure) noexcept;

}  // namespace medusa::emulator::cublas

// Ends an entry point whose body is a function-try-block.
#define OR_REPORT_AS(driver_failure)                                               \
  catch (...) {                                                                    \
    return ::medusa::emulator::cublas::report_exception(__func__, driver_failure); \
  }
#define OR_REPORT OR_REPORT_AS(CUBLAS_STATUS_EXECUTION_FAILED)
