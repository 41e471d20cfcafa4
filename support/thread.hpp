#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <thread>

namespace medusa {

// A named thread that takes none of the program's signals.
[[nodiscard]] std::thread start_thread(const char* name, std::function<void()> work);

class stopwatch {
 public:
  [[nodiscard]] std::uint64_t microseconds() const {
    return std::chrono::duration_cast<std::chrono::microseconds>(std::chrono::steady_clock::now() - start_)
        .count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace medusa
