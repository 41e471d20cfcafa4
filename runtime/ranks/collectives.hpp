// The program's NCCL communicators, and calls on them.
#pragma once

#include <nccl.h>

#include <mutex>
#include <optional>

#include "runtime/driver/driver.hpp"
#include "serialization/records.hpp"

namespace medusa {

// A call with this process's addresses.
struct live_collective {
  collective_call call;  // its communicator and places are not used
  ncclComm_t communicator = nullptr;
  std::uint64_t send = 0;
  std::uint64_t receive = 0;
};

// Issues the calls as one group. Throws.
void issue_collectives(const std::vector<live_collective>& calls, CUstream stream);

// NCCL's own allocations, modules and copies are none of Medusa's business.
[[nodiscard]] bool is_called_by_nccl(const void* caller);

// Marks this thread as inside NCCL, which may reach the driver through a shared runtime library.
class nccl_scope {
 public:
  nccl_scope();
  ~nccl_scope();
  nccl_scope(const nccl_scope&) = delete;
  nccl_scope& operator=(const nccl_scope&) = delete;
};

// Communicators are known by the order in which they were created outside stages.
class communicator_table {
 public:
  void add(ncclComm_t communicator);
  void remove(ncclComm_t communicator);
  [[nodiscard]] std::optional<communicator_record> describe(ncclComm_t communicator) const;
  // Null unless it exists, with the same rank and size.
  [[nodiscard]] ncclComm_t find(const communicator_record& record) const;

 private:
  mutable std::mutex mutex_;
  std::vector<ncclComm_t> created_;  // null once destroyed
};

}  // namespace medusa
