// Implements the cuIpc*MemHandle calls for Medusa's memory, because the driver's own refuse mapped memory.
// Safe on several threads.
#pragma once

#include <map>
#include <mutex>

#include "runtime/memory/memory.hpp"

namespace medusa {

class peer_memory {
 public:
  explicit peer_memory(memory_manager& memory) : memory_(memory) {}

  // Returns the same 64 bytes for as long as the allocation lives, since engines use them as a key.
  [[nodiscard]] CUipcMemHandle handle_for(const allocation& exported, std::uint32_t rank);
  // The random number by which other processes find this one's socket.
  [[nodiscard]] std::uint64_t token();
  // Starts serving this process's exported allocations, and returns the token.
  std::uint64_t serve();

  [[nodiscard]] static bool is_medusa_handle(const CUipcMemHandle& handle);
  // Opening a handle again returns the same address, and needs one more close.
  [[nodiscard]] std::uint64_t open(const CUipcMemHandle& handle, std::uint32_t stage_id, std::uint32_t device,
                                   bool repeats);
  // Opens what a skipped stage would have opened.
  void reopen(const allocation_record& record, std::uint64_t peer_token);
  void close(const allocation& imported);

  // The process that an imported allocation came from, and how often the program has opened it.
  struct origin {
    std::uint64_t token = 0;
    std::uint32_t times_open = 0;
  };
  [[nodiscard]] origin origin_of(const allocation& imported);

 private:
  struct opening {
    std::uint64_t token = 0;
    std::uint64_t peer_serial = 0;  // 0 if it was reopened
    std::uint32_t count = 0;
    allocation local;
  };

  memory_manager& memory_;
  std::mutex mutex_;
  std::uint64_t token_ = 0;
  bool is_serving_ = false;
  std::vector<opening> open_;
};

}  // namespace medusa
