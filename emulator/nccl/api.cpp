// NCCL's entry points: handles, argument checks, groups and errors.

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <cstring>
#include <functional>

#include "emulator/nccl/launch.hpp"
#include "emulator/nccl/reduction.hpp"
#include "emulator/nccl/rendezvous.hpp"

namespace medusa::emulator::nccl {
namespace {

constexpr ncclResult_t result_of(cause why) { return static_cast<ncclResult_t>(why); }
static_assert(result_of(cause::cuda) == ncclUnhandledCudaError &&
              result_of(cause::remote) == ncclRemoteError);
static_assert(sizeof(rendezvous_id) <= sizeof(ncclUniqueId));

struct process_state {
  std::mutex mutex;
  std::map<ncclComm_t, std::shared_ptr<communicator>> communicators;
  std::string last_error;
};

// Never destroyed, so that nothing calls the driver at exit.
process_state& process() {
  static auto* const state = new process_state;
  return *state;
}

struct group_state {
  int depth = 0;
  std::vector<call> calls;
  std::vector<std::function<void()>> windows;  // each registers one
  std::optional<failure> first_failure;
};

thread_local group_state group;

ncclResult_t note_failure(const char* function, const failure& error) {
  const std::string message = std::string(function) + ": " + error.what();
  report(message);
  const std::lock_guard lock(process().mutex);
  process().last_error = message;
  return result_of(error.why());
}

ncclResult_t guarded(const char* function, const std::function<void()>& body) {
  try {
    body();
    return ncclSuccess;
  } catch (const failure& error) {
    return note_failure(function, error);
  } catch (const std::exception& error) {
    return note_failure(function, failure(cause::internal, error.what()));
  }
}

template <class T>
T& given(T* pointer) {
  require(pointer != nullptr, cause::argument, "a required pointer is null");
  return *pointer;
}

std::shared_ptr<communicator> find(ncclComm_t handle) {
  const std::lock_guard lock(process().mutex);
  const auto found = process().communicators.find(handle);
  require(found != process().communicators.end(), cause::argument,
          "the communicator is null, destroyed or another process's");
  return found->second;
}

ncclComm_t publish(std::shared_ptr<mesh> peers, CUcontext context) {
  const auto created = std::make_shared<communicator>(std::move(peers), context);
  auto* const handle = reinterpret_cast<ncclComm_t>(created.get());
  const std::lock_guard lock(process().mutex);
  process().communicators.emplace(handle, created);
  return handle;
}

void end(ncclComm_t handle, void (communicator::*how)()) {
  if (handle == nullptr) return;
  const auto ending = find(handle);
  (*ending.*how)();
  const std::lock_guard lock(process().mutex);
  process().communicators.erase(handle);
}

// Nothing in a config changes results. Calls block even when it allows them not to.
void check_config(const ncclConfig_t* config) {
  constexpr ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
  require(config == nullptr || config->magic == initial.magic, cause::argument,
          "the config did not start as NCCL_CONFIG_INITIALIZER");
}

void initialize(ncclComm_t* handle, int size, const ncclUniqueId& opaque, int rank,
                const ncclConfig_t* config) {
  given(handle) = nullptr;
  check_config(config);
  rendezvous_id id;
  std::memcpy(static_cast<void*>(&id), opaque.internal, sizeof id);
  CUcontext context = context_for_communicator();
  *handle = publish(join(id, rank, size, current_gpu()), context);
}

call checked(call made, ncclComm_t handle) {
  made.owner = find(handle);
  made.owner->check();
  require(made.count < (1ULL << 48) / element_bytes(made.type), cause::argument, "the count is too large");
  require(made.op >= 0 && made.op < ncclNumOps, cause::argument, "no such reduction");
  require(made.peer >= 0 && made.peer < made.owner->peers->size(), cause::argument,
          "the root or peer is not a rank");
  return made;
}

// A bad call spoils its whole group.
ncclResult_t submit(const char* function, ncclComm_t handle, const call& made) {
  return guarded(function, [&] {
    if (group.depth == 0) return launch({checked(made, handle)});
    try {
      group.calls.push_back(checked(made, handle));
    } catch (const failure& error) {
      if (!group.first_failure) group.first_failure = error;
      throw;
    }
  });
}

void end_group() {
  require(group.depth > 0, cause::usage, "no group is open");
  if (--group.depth > 0) return;
  group_state ended = std::exchange(group, {});
  if (ended.first_failure) throw failure(*ended.first_failure);
  for (const std::function<void()>& register_window : ended.windows) register_window();
  launch(std::move(ended.calls));
}

void with_registrations(communicator& owner, const std::function<void(registered_buffers&)>& change) {
  const std::lock_guard lock(owner.mutex);
  require(owner.resources != nullptr, cause::usage, "the communicator has been aborted");
  const driver_scope scope(owner.context);
  change(owner.resources->registered);
}

}  // namespace
}  // namespace medusa::emulator::nccl

using namespace medusa::emulator::nccl;

ncclResult_t ncclGetVersion(int* version) {
  return guarded(__func__, [&] { given(version) = NCCL_VERSION_CODE; });
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* opaque) {
  return guarded(__func__, [&] {
    given(opaque) = {};
    const rendezvous_id id = make_rendezvous();
    std::memcpy(opaque->internal, &id, sizeof id);
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return guarded(__func__, [&] { initialize(comm, size, id, rank, nullptr); });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return guarded(__func__, [&] { initialize(comm, size, id, rank, config); });
}

// More ids only spread the work of meeting, so the first does for all ranks.
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int id_count, ncclUniqueId* ids,
                                      ncclConfig_t* config) {
  return guarded(__func__, [&] {
    require(id_count >= 1 && id_count <= size, cause::argument, "there are no ids, or more than ranks");
    initialize(comm, size, given(ids), rank, config);
  });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t* part, ncclConfig_t* config) {
  return guarded(__func__, [&] {
    given(part) = nullptr;
    check_config(config);
    require(colour >= NCCL_SPLIT_NOCOLOR, cause::argument, "the colour is negative");
    const auto whole = find(comm);
    whole->check();
    if (auto peers = whole->peers->split(colour, key)) *part = publish(std::move(peers), whole->context);
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return guarded(__func__, [&] { find(comm)->finalize(); });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return guarded(__func__, [&] { end(comm, &communicator::destroy); });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return guarded(__func__, [&] { end(comm, &communicator::abort); });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return guarded(__func__, [&] { given(count) = find(comm)->peers->size(); });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return guarded(__func__, [&] { given(rank) = find(comm)->peers->rank(); });
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return guarded(__func__, [&] { given(device) = find(comm)->device; });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  return guarded(__func__, [&] { given(error) = result_of(find(comm)->peers->error()); });
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, size_t size, void** handle) {
  return guarded(__func__, [&] {
    given(handle) = nullptr;
    const auto owner = find(comm);
    owner->check();
    require(buffer != nullptr && size != 0, cause::argument, "the buffer is null or empty");
    with_registrations(*owner, [&](registered_buffers& all) {
      *handle = all.add_buffer(reinterpret_cast<CUdeviceptr>(buffer), size);
    });
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return guarded(__func__, [&] {
    with_registrations(*find(comm),
                       [&](registered_buffers& all) { all.remove(handle, registration_kind::buffer); });
  });
}

// Inside a group, the handle stays null until the group ends.
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t size, ncclWindow_t* window,
                                    int flags) {
  return guarded(__func__, [&] {
    given(window) = nullptr;
    const auto owner = find(comm);
    owner->check();
    require(buffer != nullptr && size != 0, cause::argument, "the buffer is null or empty");
    require((flags & ~NCCL_WIN_COLL_SYMMETRIC) == 0, cause::argument, "no such flag");
    const auto register_window = [=] {
      with_registrations(*owner, [&](registered_buffers& all) {
        *window = static_cast<ncclWindow_t>(
            all.add_window(*owner->peers, reinterpret_cast<CUdeviceptr>(buffer), size, flags));
      });
    };
    if (group.depth == 0) return register_window();
    group.windows.emplace_back(register_window);
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  return guarded(__func__, [&] {
    with_registrations(*find(comm),
                       [&](registered_buffers& all) { all.remove(window, registration_kind::window); });
  });
}

ncclResult_t ncclMemAlloc(void** pointer, size_t size) {
  return guarded(__func__, [&] {
    given(pointer) = nullptr;
    const driver_scope scope(context_for_communicator());
    *pointer = reinterpret_cast<void*>(allocate_shareable(size));
  });
}

ncclResult_t ncclMemFree(void* pointer) {
  return guarded(__func__, [&] {
    const driver_scope scope(context_for_communicator());
    if (pointer != nullptr) free_shareable(reinterpret_cast<CUdeviceptr>(pointer));
  });
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "a CUDA call failed";
    case ncclSystemError: return "a system call failed";
    case ncclInternalError: return "internal error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    case ncclRemoteError: return "a peer has ended or cannot be reached";
    case ncclInProgress: return "in progress";
    default: return "unknown result";
  }
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  thread_local std::string copy;
  const std::lock_guard lock(process().mutex);
  copy = process().last_error;
  return copy.c_str();
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() { return guarded(__func__, end_group); }

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, comm, {call_kind::all_reduce, input, output, count, type, op, 0, stream});
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, comm, {call_kind::reduce, input, output, count, type, op, root, stream});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, comm, {call_kind::reduce_scatter, input, output, count, type, op, 0, stream});
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, comm, {call_kind::broadcast, input, output, count, type, 0, root, stream});
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return submit(__func__, comm, {call_kind::broadcast, buffer, buffer, count, type, 0, root, stream});
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, comm, {call_kind::all_gather, input, output, count, type, 0, 0, stream});
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  return submit(__func__, comm, {call_kind::all_to_all, input, output, count, type, 0, 0, stream});
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, comm, {call_kind::gather, input, output, count, type, 0, root, stream});
}

ncclResult_t ncclScatter(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, comm, {call_kind::scatter, input, output, count, type, 0, root, stream});
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(__func__, comm, {call_kind::send, input, nullptr, count, type, 0, peer, stream});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(__func__, comm, {call_kind::receive, nullptr, output, count, type, 0, peer, stream});
}

// Programs link against these, or look them up at start, whether or not they call them.
#define NOT_EMULATED(name)                                                         \
  __attribute__((visibility("default"))) ncclResult_t name##_refused() asm(#name); \
  ncclResult_t name##_refused() { return note_failure(#name, failure(cause::usage, "not emulated")); }
NOT_EMULATED(ncclCommInitAll)
NOT_EMULATED(ncclCommRevoke)
NOT_EMULATED(ncclCommShrink)
NOT_EMULATED(ncclCommSuspend)
NOT_EMULATED(ncclCommResume)
NOT_EMULATED(ncclRedOpCreatePreMulSum)
NOT_EMULATED(ncclRedOpDestroy)
NOT_EMULATED(ncclGroupSimulateEnd)
