// Holds device memory for restored graphs that have not been built yet. Safe on several threads.
//
// In a normal start, a stage's graphs have their memory when the stage ends. In a restored start they are
// built later, and by then the program or another process could have taken all that is free. So the reserve
// takes that memory when the stage restores, and gives it back block by block as the graphs are built.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/driver/devices.hpp"

namespace medusa {

// An estimate of the device memory that executable graphs with this many nodes take.
[[nodiscard]] constexpr std::uint64_t graph_bytes(std::uint64_t nodes) { return nodes * 3072; }

class graph_memory_reserve {
 public:
  explicit graph_memory_reserve(const device_table& devices) : devices_(devices) {}

  // Graphs in `context` will need `bytes` more. What the driver refuses stays unreserved.
  void add(CUcontext context, std::uint32_t device, std::uint64_t bytes);
  // Graphs that needed `bytes` have been built or withdrawn.
  void remove(CUcontext context, std::uint64_t bytes);
  // Frees one block for a build that has run out of memory. Returns false if none is left.
  [[nodiscard]] bool free_one_block(CUcontext context);

  // The memory that the reserve would lack, if the unbuilt graphs needed `more` bytes than they do now.
  [[nodiscard]] std::uint64_t shortfall(CUcontext context, std::uint64_t more) const;
  // Returns the memory that would be free if all graphs were built. `query` asks the driver what is free now.
  [[nodiscard]] std::uint64_t free_once_built(CUcontext context,
                                              const std::function<std::uint64_t()>& query) const;

 private:
  struct block {
    CUmemGenericAllocationHandle handle = 0;  // physical memory, which is never mapped
    std::uint64_t bytes = 0;
  };

  struct account {
    std::uint64_t needed = 0;
    std::uint64_t held = 0;  // the sum of the blocks, which exceeds `needed` by less than one of them
    std::vector<block> blocks;
  };

  static void free_last_block(account& own);

  const device_table& devices_;
  mutable std::mutex mutex_;  // held across the driver's calls, so that `held` always agrees with the driver
  std::map<CUcontext, account> accounts_;
};

}  // namespace medusa
