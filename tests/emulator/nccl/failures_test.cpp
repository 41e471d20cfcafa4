// What the stand-in refuses, and how ranks learn of each other's end.

#include <gmock/gmock.h>
#include <medusa/emulator.h>

#include <csignal>
#include <thread>

#include "tests/contract/nccl_fixture.hpp"

namespace medusa::testing {
namespace {

using ::testing::HasSubstr;

class Failures : public nccl_test {
 protected:
  ncclResult_t async_error() {
    ncclResult_t error = ncclSuccess;
    OK(ncclCommGetAsyncError(comm, &error));
    return error;
  }

  static void expect_survivors_pass(int size, int killed) {
    const std::vector<outcome> results = run_ranks(size);
    for (int at = 0; at < size; ++at) {
      if (at == killed) continue;
      expect_passed(results[at]);
      EXPECT_THAT(results[at].err, HasSubstr("medusa emulator: NCCL"));
    }
    EXPECT_EQ(results[killed].status, 128 + SIGKILL);
  }
};

TEST_F(Failures, AWindowNeedsAlignedMappedMemoryOfOneSizeOnAllRanks) {
  ON_RANKS(2, {"NCCL_HOSTID", "one"}, {"NCCL_MULTI_RANK_GPU_ENABLE", "1"});
  void* buffer = nullptr;
  OK(ncclMemAlloc(&buffer, 8192));
  ncclWindow_t window = nullptr;
  const auto add = [&](void* start, std::size_t bytes, int flags = NCCL_WIN_COLL_SYMMETRIC) {
    return ncclCommWindowRegister(comm, start, bytes, &window, flags);
  };
  EXPECT_EQ(add(word_pointer(), 4), ncclUnhandledCudaError);
  EXPECT_EQ(add(static_cast<char*>(buffer) + 512, 512), ncclInvalidArgument);
  EXPECT_EQ(add(buffer, 3 * mebibyte), ncclInvalidArgument);
  EXPECT_EQ(add(buffer, 0), ncclInvalidArgument);
  EXPECT_EQ(add(buffer, 4096, 64), ncclInvalidArgument);
  EXPECT_EQ(add(buffer, 4096 << rank), ncclInvalidUsage);
  OK(ncclGroupStart());
  OK(add(buffer, 4096));
  EXPECT_EQ(window, nullptr);
  OK(ncclGroupEnd());
  EXPECT_NE(window, nullptr);
  EXPECT_EQ(ncclCommDeregister(comm, window), ncclInvalidUsage);
  OK(ncclCommWindowDeregister(comm, window));
  EXPECT_EQ(ncclCommWindowDeregister(comm, window), ncclInvalidUsage);
  OK(ncclMemFree(buffer));
}

TEST_F(Failures, RanksMustNotMixRegisteredBuffersWithOthers) {
  ON_RANKS(2);
  ncclWindow_t window = nullptr;
  OK(ncclCommWindowRegister(comm, word_pointer(), 4, &window, NCCL_WIN_DEFAULT));
  EXPECT_EQ(window, nullptr) << "the ranks are on two hosts";
  warm_up();
  void* handle = nullptr;
  if (rank == 0) OK(ncclCommRegister(comm, word_pointer(), 4, &handle));
  sum_word();
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_LAUNCH_FAILED);
  EXPECT_NE(async_error(), ncclSuccess);
}

TEST_F(Failures, EachKindOfConnectionMustBeMadeOutsideACapture) {
  ON_RANKS(2);
  const auto pass_from = [&](int sender) {
    return rank == sender ? ncclSend(word_pointer(), 1, ncclUint32, 1 - rank, comm, stream)
                          : ncclRecv(word_pointer(), 1, ncclUint32, 1 - rank, comm, stream);
  };
  const std::function<ncclResult_t()> calls[] = {[&] { return sum_word(); }, [&] { return pass_from(0); },
                                                 [&] { return pass_from(1); }};
  for (const auto& call : calls) {
    capture([&] { EXPECT_EQ(call(), ncclInvalidUsage); });
    EXPECT_THAT(ncclGetLastError(comm), HasSubstr("cannot be made under capture"));
    OK(call());
    OK(cuStreamSynchronize(stream));
    capture([&] { OK(call()); });
  }
}

TEST_F(Failures, AKernelFaultsWithAnotherCommunicatorsPointer) {
  ON_RANKS(2);
  warm_up();
  CUgraph graph = capture([&] { OK(sum_word()); });
  for (CUgraphNode node : nodes_of(graph)) {
    if (type_of(node) != CU_GRAPH_NODE_TYPE_KERNEL) continue;
    CUDA_KERNEL_NODE_PARAMS parameters{};
    OK(cuGraphKernelNodeGetParams(node, &parameters));
    std::vector<void*> arguments(parameters.kernelParams, parameters.kernelParams + 5);
    std::uint64_t stale = *static_cast<std::uint64_t*>(arguments[1]) + 4096;
    arguments[1] = &stale;
    parameters.kernelParams = arguments.data();
    OK(cuGraphKernelNodeSetParams(node, &parameters));
  }
  OK(cuGraphLaunch(instantiate(graph), stream));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_LAUNCH_FAILED);
}

TEST_F(Failures, AKilledPeerFaultsEveryOtherRanksStream) {
  if (!is_child()) return expect_survivors_pass(4, 2);
  OK(join());
  warm_up();
  if (rank == 2) raise(SIGKILL);
  gate held(stream);  // or the fault could come before the call returns
  OK(sum_word());
  held.open();
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_LAUNCH_FAILED);
  EXPECT_EQ(async_error(), ncclRemoteError);
  EXPECT_EQ(sum_word(), ncclRemoteError);
}

TEST_F(Failures, APeerKilledBeforeItConnectsFailsTheFirstCall) {
  if (!is_child()) return expect_survivors_pass(3, 1);
  OK(join());
  if (rank == 1) raise(SIGKILL);
  EXPECT_EQ(sum_word(), ncclRemoteError);
}

TEST_F(Failures, APeerThatNeverComesTimesOut) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_NCCL_TIMEOUT", "1"});
  ncclUniqueId id{};
  OK(ncclGetUniqueId(&id));
  EXPECT_EQ(ncclCommInitRank(&comm, 2, id, 0), ncclRemoteError);
  EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("timed out"));
}

TEST_F(Failures, DifferentCallsAreAnErrorAndNotAHang) {
  if (!is_child()) {
    const std::vector<outcome> results = run_ranks(2);
    for (const outcome& result : results) expect_passed(result);
    EXPECT_THAT(results[0].err + results[1].err, HasSubstr("made another call"));
    return;
  }
  OK(join());
  gate held(stream);  // or the fault could come before the call returns
  OK(ncclBcast(word_pointer(), 1, ncclUint32, 1 - rank, comm, stream));
  held.open();
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_LAUNCH_FAILED);
  EXPECT_NE(async_error(), ncclSuccess);
}

TEST_F(Failures, AnAbortFreesAWaitingStreamAndSparesTheContext) {
  ON_RANKS(2);
  ncclComm_t abandoned = nullptr;
  OK(ncclCommSplit(comm, 0, 0, &abandoned, nullptr));
  OK(ncclBcast(word_pointer(), 1, ncclUint32, 0, abandoned, stream));
  write(word, 3);
  if (rank == 0) {
    OK(ncclBcast(word_pointer(), 1, ncclUint32, 1, abandoned, stream));
    EXPECT_EQ(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
    OK(ncclCommAbort(std::exchange(abandoned, nullptr)));
  }
  OK(sum_word());
  EXPECT_EQ(read(word), 6U);
  OK(ncclCommAbort(abandoned));
}

TEST_F(Failures, AnAbortEndsAnotherThreadsWaitForAConnection) {
  ON_RANKS(2);
  ncclComm_t abandoned = nullptr;
  OK(ncclCommSplit(comm, 0, 0, &abandoned, nullptr));
  if (rank == 0) {
    const auto before = medusa_emulator_call_count("cuStreamGetCaptureInfo");
    const std::jthread waiter(
        [&] { EXPECT_NE(ncclBcast(word_pointer(), 1, ncclUint32, 0, abandoned, stream), ncclSuccess); });
    while (medusa_emulator_call_count("cuStreamGetCaptureInfo") == before)
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    OK(ncclCommAbort(abandoned));
  }
  warm_up();
  if (rank == 1) OK(ncclCommAbort(abandoned));
}

TEST_F(Failures, DestroyingBeforeTheGraphsIsAnError) {
  ON_RANKS(2);
  warm_up();
  capture([&] { OK(sum_word()); });
  setenv("MEDUSA_EMULATOR_NCCL_TIMEOUT", "1", 1);
  EXPECT_EQ(ncclCommDestroy(comm), ncclInvalidUsage);
  unsetenv("MEDUSA_EMULATOR_NCCL_TIMEOUT");
  EXPECT_THAT(ncclGetLastError(comm), HasSubstr("Destroy the graphs"));
}

TEST_F(Failures, RanksDoNotShareAGpuUnasked) {
  if (!is_child()) {
    for (const outcome& result : run_ranks(2, {{"NCCL_HOSTID", std::nullopt}})) expect_passed(result);
    return;
  }
  EXPECT_EQ(join(), ncclInvalidUsage);
  EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("NCCL_MULTI_RANK_GPU_ENABLE"));
}

TEST_F(Failures, BadArgumentsAreErrorsAndSpoilTheirGroup) {
  ON_RANKS(1);
  void* data = word_pointer();
  ncclComm_t other = nullptr;
  ncclConfig_t config{};
  EXPECT_EQ(ncclCommInitRank(&other, 1, ncclUniqueId{}, 0), ncclInvalidArgument);
  EXPECT_EQ(ncclCommSplit(comm, 0, 0, &other, &config), ncclInvalidArgument);
  EXPECT_EQ(ncclBcast(data, 1, ncclUint32, 0, nullptr, stream), ncclInvalidArgument);
  EXPECT_EQ(ncclBcast(data, 1, ncclUint32, 1, comm, stream), ncclInvalidArgument);
  EXPECT_EQ(ncclBcast(data, 1, ncclNumTypes, 0, comm, stream), ncclInvalidArgument);
  EXPECT_EQ(ncclBcast(data, SIZE_MAX, ncclUint32, 0, comm, stream), ncclInvalidArgument);
  EXPECT_EQ(ncclAllReduce(data, data, 1, ncclUint32, ncclNumOps, comm, stream), ncclInvalidArgument);
  EXPECT_EQ(ncclSend(data, 1, ncclUint32, 0, comm, stream), ncclInvalidUsage);
  EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
  void* seven = upload({7});
  OK(ncclGroupStart());
  OK(ncclAllGather(seven, data, 1, ncclUint32, comm, stream));
  EXPECT_EQ(ncclBcast(data, 1, ncclUint32, -1, comm, stream), ncclInvalidArgument);
  EXPECT_EQ(ncclGroupEnd(), ncclInvalidArgument);
  EXPECT_EQ(read(word), 0U);
  OK(ncclAllGather(seven, data, 1, ncclUint32, comm, stream));
  EXPECT_EQ(read(word), 7U);
}

TEST_F(Failures, ABadVariableIsNamed) {
  IN_OWN_PROCESS();
  const std::pair<const char*, const char*> cases[] = {
      {"NCCL_SOCKET_IFNAME", "=l"}, {"NCCL_COMM_ID", "127.0.0.1"}, {"NCCL_COMM_ID", "127.0.0.1:70000"}};
  for (const auto& [name, value] : cases) {
    ncclUniqueId id{};
    setenv(name, value, 1);
    EXPECT_EQ(ncclGetUniqueId(&id), ncclInvalidArgument);
    EXPECT_THAT(ncclGetLastError(nullptr), ::testing::AllOf(HasSubstr(name), HasSubstr(value)));
    unsetenv(name);
  }
}

TEST_F(Failures, AFailedDriverCallUnderCaptureLeavesTheCommunicatorUsable) {
  ON_RANKS(2);
  warm_up();
  int errors = 0;
  for (unsigned nth = 1;; ++nth) {
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    medusa_emulator_fail_call(nth, CUDA_ERROR_UNKNOWN);
    const ncclResult_t result = sum_word();
    const bool injected = medusa_emulator_fail_call(0, 0) != 0;
    OK(end_capture());
    if (!injected) break;
    EXPECT_THAT(result, ::testing::AnyOf(ncclUnhandledCudaError, ncclSuccess)) << nth;
    errors += result == ncclSuccess ? 0 : 1;
  }
  EXPECT_GT(errors, 5);
  write(word, 1);
  OK(sum_word());
  EXPECT_EQ(read(word), 2U);
}

}  // namespace
}  // namespace medusa::testing
