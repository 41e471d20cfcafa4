#include "runtime/ranks/collectives.hpp"

#include <algorithm>
#include <utility>

#include "runtime/driver/objects.hpp"

namespace medusa {
namespace {

constinit thread_local int nccl_depth = 0;
constinit thread_local bool is_allocating_for_program = false;

template <typename... Parameters>
void call_nccl(const char* name, ncclResult_t (*function)(Parameters...),
               std::type_identity_t<Parameters>... arguments) {
  if (function == nullptr) fail("this NCCL has no {}", name);
  const ncclResult_t status = function(arguments...);
  if (status != ncclSuccess) fail("{} failed: {}", name, MEDUSA_FUNCTION(ncclGetErrorString)(status));
}

#define MEDUSA_NCCL(name, ...) call_nccl(#name, MEDUSA_FUNCTION(name) __VA_OPT__(, ) __VA_ARGS__)

void issue(const live_collective& live, CUstream stream) {
  const void* send = pointer_to(live.send);
  void* receive = pointer_to(live.receive);
  const std::size_t count = live.call.count;
  const auto type = static_cast<ncclDataType_t>(live.call.data_type);
  const auto reduction = static_cast<ncclRedOp_t>(live.call.reduction);
  const auto peer = static_cast<int>(live.call.peer);
  ncclComm_t group = live.communicator;
  switch (live.call.operation) {
    case collective::all_reduce:
      return MEDUSA_NCCL(ncclAllReduce, send, receive, count, type, reduction, group, stream);
    case collective::broadcast:
      return MEDUSA_NCCL(ncclBroadcast, send, receive, count, type, peer, group, stream);
    case collective::reduce:
      return MEDUSA_NCCL(ncclReduce, send, receive, count, type, reduction, peer, group, stream);
    case collective::all_gather: return MEDUSA_NCCL(ncclAllGather, send, receive, count, type, group, stream);
    case collective::reduce_scatter:
      return MEDUSA_NCCL(ncclReduceScatter, send, receive, count, type, reduction, group, stream);
    case collective::all_to_all: return MEDUSA_NCCL(ncclAlltoAll, send, receive, count, type, group, stream);
    case collective::gather: return MEDUSA_NCCL(ncclGather, send, receive, count, type, peer, group, stream);
    case collective::scatter:
      return MEDUSA_NCCL(ncclScatter, send, receive, count, type, peer, group, stream);
    case collective::send: return MEDUSA_NCCL(ncclSend, send, count, type, peer, group, stream);
    case collective::receive: return MEDUSA_NCCL(ncclRecv, receive, count, type, peer, group, stream);
  }
}

communicator_record examine(ncclComm_t communicator, std::uint32_t number) {
  int rank = 0;
  int size = 0;
  MEDUSA_NCCL(ncclCommUserRank, communicator, &rank);
  MEDUSA_NCCL(ncclCommCount, communicator, &size);
  return {number, static_cast<std::uint32_t>(rank), static_cast<std::uint32_t>(size), {}, true};
}

// A communicator that was made non-blocking finishes its groups in the background.
void wait_for(ncclComm_t communicator) {
  ncclResult_t state = ncclInProgress;
  while (state == ncclInProgress) {
    MEDUSA_NCCL(ncclCommGetAsyncError, communicator, &state);
    if (state == ncclInProgress) sched_yield();
  }
  if (state != ncclSuccess) fail("NCCL failed: {}", MEDUSA_FUNCTION(ncclGetErrorString)(state));
}

}  // namespace

void issue_collectives(const std::vector<live_collective>& calls, CUstream stream) {
  const nccl_scope inside;
  MEDUSA_NCCL(ncclGroupStart);
  for (const live_collective& call : calls) issue(call, stream);
  const ncclResult_t status = MEDUSA_FUNCTION(ncclGroupEnd)();
  if (status != ncclSuccess && status != ncclInProgress) {
    fail("ncclGroupEnd failed: {}", MEDUSA_FUNCTION(ncclGetErrorString)(status));
  }
  for (const live_collective& call : calls) wait_for(call.communicator);
}

bool is_called_by_nccl(const void* caller) {
  if (nccl_depth > 0) return true;
  const std::optional<loaded_object> object = object_at(caller);
  return object && file_name(object->path).starts_with("libnccl");
}

bool is_for_nccl_itself(const void* caller) {
  return !is_allocating_for_program && is_called_by_nccl(caller);
}

nccl_scope::nccl_scope(bool allocates_for_program)
    : outer_allocates_for_program_(std::exchange(is_allocating_for_program, allocates_for_program)) {
  ++nccl_depth;
}

nccl_scope::~nccl_scope() {
  --nccl_depth;
  is_allocating_for_program = outer_allocates_for_program_;
}

void communicator_table::add(ncclComm_t communicator) {
  const std::lock_guard lock(mutex_);
  created_.push_back(communicator);
}

void communicator_table::remove(ncclComm_t communicator) {
  const std::lock_guard lock(mutex_);
  std::ranges::replace(created_, communicator, nullptr);
  registrations_.erase(communicator);
}

std::optional<communicator_record> communicator_table::describe(ncclComm_t communicator) const {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(created_, communicator);
  if (found == created_.end()) return std::nullopt;
  return examine(communicator, found - created_.begin());
}

ncclComm_t communicator_table::find(const communicator_record& record) const {
  const std::lock_guard lock(mutex_);
  if (record.number >= created_.size() || created_[record.number] == nullptr) return nullptr;
  const communicator_record live = examine(created_[record.number], record.number);
  return live.rank == record.rank && live.size == record.size ? created_[record.number] : nullptr;
}

void communicator_table::add_registration(ncclComm_t communicator, const registration_record& record,
                                          const void* handle) {
  const std::lock_guard lock(mutex_);
  registrations_[communicator].push_back({record, handle});
}

// A handle that is not known belongs to one of the registrations that had none yet. Taking the oldest of
// those gives the same list in all starts that make the same calls.
void communicator_table::remove_registration(ncclComm_t communicator, bool is_window, const void* handle) {
  const std::lock_guard lock(mutex_);
  const auto all = registrations_.find(communicator);
  if (handle == nullptr || all == registrations_.end()) return;
  for (const void* wanted : {handle, static_cast<const void*>(nullptr)}) {
    const auto found = std::ranges::find_if(all->second, [&](const registration& one) {
      return one.handle == wanted && one.record.is_window == is_window;
    });
    if (found == all->second.end()) continue;
    all->second.erase(found);
    return;
  }
}

void communicator_table::collect_registrations(const live_collective& call,
                                               std::vector<registration_record>& sorted) const {
  const std::lock_guard lock(mutex_);
  const auto all = registrations_.find(call.communicator);
  if (call.call.count == 0 || all == registrations_.end()) return;
  for (const auto& [record, handle] : all->second) {
    const range addresses{record.address, record.size};
    if (!addresses.holds(call.send) && !addresses.holds(call.receive)) continue;
    const auto next = std::ranges::lower_bound(sorted, record);
    if (next == sorted.end() || *next != record) sorted.insert(next, record);
  }
}

bool communicator_table::is_window_handle(std::uint64_t word) const {
  const auto is_it = [&](const registration& one) {
    return one.record.is_window && address_of(one.handle) == word;
  };
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(registrations_,
                             [&](const auto& each) { return std::ranges::any_of(each.second, is_it); });
}

}  // namespace medusa
