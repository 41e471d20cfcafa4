// The program's NCCL communicators, and calls on them.
#pragma once

#include <nccl.h>

#include <mutex>
#include <optional>

#include "runtime/driver/driver.hpp"
#include "serialization/records.hpp"

namespace medusa {

// A collective call with this process's own communicator and addresses, as opposed to a saved one.
struct live_collective {
  collective_call call;  // its communicator and places are not used
  ncclComm_t communicator = nullptr;
  std::uint64_t send = 0;
  std::uint64_t receive = 0;
};

// Issues the calls as one group. Throws.
void issue_collectives(const std::vector<live_collective>& calls, CUstream stream);

// Whether NCCL made the current call. Medusa leaves NCCL's own allocations, modules and copies alone.
[[nodiscard]] bool is_called_by_nccl(const void* caller);

// Marks this thread as inside NCCL, which may reach the driver through a shared runtime library.
class nccl_scope {
 public:
  nccl_scope();
  ~nccl_scope();
  nccl_scope(const nccl_scope&) = delete;
  nccl_scope& operator=(const nccl_scope&) = delete;
};

// The archive identifies a communicator by its place in the order of creation. Safe on several threads.
class communicator_table {
 public:
  void add(ncclComm_t communicator);
  void remove(ncclComm_t communicator);
  [[nodiscard]] std::optional<communicator_record> describe(ncclComm_t communicator) const;
  // Returns null unless that communicator exists, and has the recorded rank and size.
  [[nodiscard]] ncclComm_t find(const communicator_record& record) const;

 private:
  mutable std::mutex mutex_;
  std::vector<ncclComm_t> created_;  // null once destroyed
};

}  // namespace medusa
