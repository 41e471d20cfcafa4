// Calls fail by throwing. The entry point turns the exception into the call's status.
#pragma once

#include <cuda.h>

#include <exception>
#include <string>
#include <string_view>
#include <utility>

namespace medusa::emulator {

class failure : public std::exception {
 public:
  failure(CUresult status, std::string reason) : status_(status), reason_(std::move(reason)) {}
  [[nodiscard]] CUresult status() const { return status_; }
  [[nodiscard]] const char* what() const noexcept override { return reason_.c_str(); }

 private:
  CUresult status_;
  std::string reason_;
};

// Writes one line to standard error.
void report(std::string_view message);

// For errors that a GPU gives too. The reason is shown only under MEDUSA_EMULATOR_DEBUG.
[[noreturn]] void fail(CUresult status, const char* reason);

// For the emulator's own limits, and for errors that the status alone would not explain.
[[noreturn]] void fail_aloud(CUresult status, const std::string& reason);
[[noreturn]] void not_emulated(const char* feature);

inline void require(bool condition, const char* reason, CUresult status = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) fail(status, reason);
}

template <class T>
T& given(T* pointer) {
  require(pointer != nullptr, "a required pointer is null");
  return *pointer;
}

template <class T, class Value>
void set_if_given(T* pointer, const Value& value) {
  if (pointer != nullptr) *pointer = value;
}

// Null for a number that is no status.
[[nodiscard]] const char* status_name(CUresult status);

}  // namespace medusa::emulator
