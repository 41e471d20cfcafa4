// Graphs of two ranks. Each rank has a GPU of its own if the machine has two, and otherwise they share one.

#include <dlfcn.h>
#include <nccl.h>

#include "self_test/engine.hpp"

namespace medusa::self_test {
namespace {

template <typename Plain>
Plain from_other_rank(const engine& program, Plain own) {
  auto* const bytes = reinterpret_cast<char*>(&own);
  program.exchange({bytes, sizeof own}).copy(bytes, sizeof own);
  return own;
}

CUdeviceptr open_other_ranks(const engine& program, CUdeviceptr own) {
  CUipcMemHandle handle{};
  CUdeviceptr opened = 0;
  MUST_SUCCEED(cuIpcGetMemHandle(&handle, own));
  MUST_SUCCEED(
      cuIpcOpenMemHandle(&opened, from_other_rank(program, handle), CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
  return opened;
}

void peer_buffers(engine& program) {
  needs_attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, "exportable memory");
  if (workbench::device_count() > 1) needs_peer_access();
  const CUdeviceptr early = open_other_ranks(program, program.buffer(100 + program.rank()));
  const CUdeviceptr own = program.buffer(200 + program.rank());
  program.stage([&] {
    const CUdeviceptr late = open_other_ranks(program, own);
    program.put([&] {
      program.fold(early);
      program.fold(late);
    });
  });
}

// Calls the function of this name in libnccl.so.2, which the self-test does not link to.
#define CALL_NCCL(library, name, ...) call_nccl<decltype(name)>(library, #name, __VA_ARGS__)

template <typename Function, typename... Arguments>
void call_nccl(void* library, const char* name, Arguments... arguments) {
  auto* const function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr) fail("libnccl.so.2 lacks {}", name);
  const ncclResult_t result = function(arguments...);
  if (result != ncclSuccess) fail("{} returned the result {}", name, static_cast<int>(result));
}

void nccl_calls(engine& program) {
  needs_two_gpus();
  void* const nccl = dlopen("libnccl.so.2", RTLD_LAZY);
  needs(nccl != nullptr, "libnccl.so.2 cannot be loaded; put its folder in LD_LIBRARY_PATH");
  ncclUniqueId id{};
  if (program.rank() == 0) CALL_NCCL(nccl, ncclGetUniqueId, &id);
  const ncclUniqueId of_other = from_other_rank(program, id);
  ncclComm_t communicator = nullptr;
  CALL_NCCL(nccl, ncclCommInitRank, &communicator, 2, program.rank() == 0 ? id : of_other, program.rank());

  const CUdeviceptr in = program.buffer(100 + 100 * program.rank());
  const CUdeviceptr sums = program.buffer(0);
  const auto add_up = [&] {
    CALL_NCCL(nccl, ncclAllReduce, reinterpret_cast<void*>(in), reinterpret_cast<void*>(sums), engine::words,
              ncclUint32, ncclSum, communicator, program.stream);
  };
  add_up();  // NCCL connects at its first call, which it cannot do during a stream capture
  MUST_SUCCEED(cuStreamSynchronize(program.stream));
  program.stage([&] {
    program.put([&] {
      program.call(program.append, in, 1U);
      add_up();
      program.fold(sums);
    });
  });
}

constexpr graph_check checks[] = {
    {"peer-buffers", "ranks that read each other's buffers, as in a custom all-reduce", peer_buffers},
    {"nccl-calls", "graphs with NCCL calls", nccl_calls},
};

}  // namespace

std::span<const graph_check> rank_checks() { return checks; }

}  // namespace medusa::self_test
