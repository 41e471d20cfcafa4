// The allocations that were live when the current stage began. For one thread at a time.
//
// A start may have thousands of stages and of allocations. So the baseline is not copied anew for each stage:
// it takes in only the allocations that have come and gone since the previous one.
#pragma once

#include <memory>

#include "runtime/memory/memory.hpp"

namespace medusa {

class memory_baseline {
 public:
  explicit memory_baseline(memory_manager& memory);
  ~memory_baseline();

  // Moves the baseline to the present. Returns the addresses of each allocation that has come or gone.
  std::vector<range> advance();

  // The allocation that held this address, with its order and siblings, or null. Its other fields are as they
  // were when the baseline took it in. The pointer is valid until the next `advance`.
  [[nodiscard]] const allocation* at(std::uint64_t address) const;
  // Allocations with a higher serial were made after the baseline.
  [[nodiscard]] std::uint64_t newest_serial() const;
  // How many different threads made the allocations of this size class.
  [[nodiscard]] std::size_t threads_of(const size_class& group) const;

 private:
  struct state;
  std::unique_ptr<state> state_;
};

}  // namespace medusa
