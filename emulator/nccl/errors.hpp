// Calls fail by throwing. The entry point turns the exception into the call's result.
#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>

namespace medusa::emulator::nccl {

// ncclResult_t's values. nccl.h is slow to compile, so few files include it.
enum class cause { none, cuda, system, internal, argument, usage, remote };

class failure : public std::runtime_error {
 public:
  failure(cause why, const std::string& message) : std::runtime_error(message), why_(why) {}
  [[nodiscard]] cause why() const { return why_; }

 private:
  cause why_;
};

inline void require(bool condition, cause why, const char* message) {
  if (!condition) throw failure(why, message);
}

inline void report(const std::string& message) {
  std::fprintf(stderr, "medusa emulator: NCCL: %s\n", message.c_str());
}

}  // namespace medusa::emulator::nccl
