// What happens around every call: counting, logging, injected failures and the lock.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <span>

namespace medusa::emulator {

enum class call_kind {
  early,  // works before cuInit, and takes no lock
  ordinary,
  per_thread,  // a _ptds or _ptsz variant, in which stream 0 is the thread's own
};

struct entry_point {
  const char* name;  // as cuGetProcAddress takes it
  int version;       // the first that has this signature
  call_kind kind;
  void* address;
  std::atomic<std::uint64_t>* calls;
};

[[nodiscard]] std::span<const entry_point> entry_points();

// Runs body(arguments), and returns its status.
CUresult dispatch(const char* name, call_kind kind, std::atomic<std::uint64_t>& calls,
                  void (*body)(const void*), const void* arguments);

}  // namespace medusa::emulator
