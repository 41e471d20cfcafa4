// The program's NCCL communicators, and calls on them.
#pragma once

#include <nccl.h>

#include <map>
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

// Whether NCCL made the current call, and not for the program's ncclMemAlloc. That memory is the program's.
[[nodiscard]] bool is_for_nccl_itself(const void* caller);

// Marks this thread as inside NCCL, which may reach the driver through a shared runtime library.
class nccl_scope {
 public:
  explicit nccl_scope(bool allocates_for_program = false);
  ~nccl_scope();
  nccl_scope(const nccl_scope&) = delete;
  nccl_scope& operator=(const nccl_scope&) = delete;

 private:
  bool outer_allocates_for_program_;
};

// The archive identifies a communicator by its place in the order of creation. Safe on several threads.
class communicator_table {
 public:
  void add(ncclComm_t communicator);
  void remove(ncclComm_t communicator);
  [[nodiscard]] std::optional<communicator_record> describe(ncclComm_t communicator) const;
  // Returns null unless that communicator exists, and has the recorded rank and size.
  [[nodiscard]] ncclComm_t find(const communicator_record& record) const;

  // `handle` is null if NCCL gives none, or gives it only later, as it does for a window inside a group.
  void add_registration(ncclComm_t communicator, const registration_record& record, const void* handle);
  void remove_registration(ncclComm_t communicator, bool is_window, const void* handle);
  // Adds the registrations that hold the call's buffers to `sorted`, unless they are in it.
  void collect_registrations(const live_collective& call, std::vector<registration_record>& sorted) const;
  [[nodiscard]] bool is_window_handle(std::uint64_t word) const;

 private:
  struct registration {
    registration_record record;
    const void* handle = nullptr;
  };

  mutable std::mutex mutex_;
  std::map<ncclComm_t, std::vector<registration>> registrations_;  // oldest first
  std::vector<ncclComm_t> created_;                                // null once destroyed
};

}  // namespace medusa
