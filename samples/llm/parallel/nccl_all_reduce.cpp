// NCCL, loaded at run time as vLLM's pynccl loads it.
#include <dlfcn.h>
#include <nccl.h>

#include <algorithm>
#include <cstdlib>

#include "samples/llm/log.hpp"
#include "samples/llm/parallel/all_reduce.hpp"
#include "samples/llm/parallel/rank_group.hpp"

namespace medusa::llm {
namespace {

void* find_in_nccl(const char* name) {
  static void* const library = dlopen("libnccl.so.2", RTLD_NOW);
  void* const found = library != nullptr ? dlsym(library, name) : nullptr;
  if (found == nullptr) fail("--all-reduce nccl needs libnccl.so.2: {}", dlerror());
  return found;
}

#define LLM_NCCL_FUNCTION(name) reinterpret_cast<decltype(&(name))>(find_in_nccl(#name))

ncclDataType_t type_of(number_format format) {
  if (format == number_format::fp32) return ncclFloat32;
  return format == number_format::fp16 ? ncclFloat16 : ncclBfloat16;
}

// The communicator lasts as long as the process. Destroying one waits until every graph that uses it
// is gone, and for peers, which may be gone already.
class nccl_all_reduce final : public all_reduce {
 public:
  nccl_all_reduce(rank_group& group, bool ranks_share_a_gpu) {
    // Every rank checks every pair, so one with a GPU to itself must allow the others to share.
    const int shares = ranks_share_a_gpu ? 1 : 0;
    if (std::ranges::max(group.all_gather(&shares)) != 0) allow_sharing(group.rank());
    ncclUniqueId id{};
    if (group.rank() == 0) check(LLM_NCCL_FUNCTION(ncclGetUniqueId)(&id), "ncclGetUniqueId");
    id = group.all_gather(&id).front();
    check(LLM_NCCL_FUNCTION(ncclCommInitRank)(&communicator_, group.size(), id, group.rank()),
          "ncclCommInitRank");
  }

  void enqueue(CUdeviceptr input, CUdeviceptr output, std::size_t bytes, number_format format,
               CUstream stream) override {
    check(all_reduce_(reinterpret_cast<void*>(input), reinterpret_cast<void*>(output),
                      bytes / size_of(format), type_of(format), ncclSum, communicator_, stream),
          "ncclAllReduce");
  }

 private:
  static void check(ncclResult_t result, const char* call) {
    if (result != ncclSuccess) fail("{} failed: {}", call, LLM_NCCL_FUNCTION(ncclGetErrorString)(result));
  }

  // NCCL refuses two ranks on one GPU. From 2.30 it has a switch; before, they must seem to be on two hosts.
  static void allow_sharing(int rank) {
    int version = 0;
    check(LLM_NCCL_FUNCTION(ncclGetVersion)(&version), "ncclGetVersion");
    setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
    if (version < NCCL_VERSION(2, 30, 0)) setenv("NCCL_HOSTID", fmt::format("rank-{}", rank).c_str(), 0);
  }

  decltype(&ncclAllReduce) all_reduce_ = LLM_NCCL_FUNCTION(ncclAllReduce);
  ncclComm_t communicator_ = nullptr;
};

}  // namespace

std::unique_ptr<all_reduce> make_nccl_all_reduce(rank_group& group, bool ranks_share_a_gpu) {
  return std::make_unique<nccl_all_reduce>(group, ranks_share_a_gpu);
}

}  // namespace medusa::llm
