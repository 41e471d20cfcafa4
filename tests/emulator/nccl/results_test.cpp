// What the stand-in computes, and the shape that it gives a graph.

#include <medusa/emulator.h>

#include <cstring>
#include <numeric>

#include "tests/contract/nccl_fixture.hpp"

namespace medusa::testing {
namespace {

using words = std::vector<unsigned>;

class Results : public nccl_test {
 protected:
  // Rank r gives values[r], one byte pattern of the type.
  std::uint64_t reduced(ncclDataType_t type, std::size_t bytes, ncclRedOp_t op,
                        std::array<std::uint64_t, 3> values) {
    std::uint64_t result = 0;
    OK(cuMemcpyHtoDAsync(word, &values[rank], bytes, stream));
    OK(ncclAllReduce(word_pointer(), word_pointer(), 1, type, op, comm, stream));
    OK(cuMemcpyDtoHAsync(&result, word, bytes, stream));
    OK(cuStreamSynchronize(stream));
    return result;
  }

  template <class T>
  void expect_reductions(ncclDataType_t type) {
    const auto bits = [](float number) {
      const T value(number);
      std::uint64_t pattern = 0;
      std::memcpy(&pattern, &value, sizeof value);
      return pattern;
    };
    const std::pair<ncclRedOp_t, float> cases[] = {{ncclSum, 12}, {ncclProd, 32}, {ncclMax, 8}, {ncclMin, 2}};
    for (const auto& [op, expected] : cases)
      EXPECT_EQ(reduced(type, sizeof(T), op, {bits(2), bits(8), bits(2)}), bits(expected))
          << type << ' ' << op;
    EXPECT_EQ(reduced(type, sizeof(T), ncclAvg, {bits(3), bits(6), bits(3)}), bits(4)) << type;
  }

  static std::vector<CUgraphNode> dependents_of(CUgraphNode node) {
    std::vector<CUgraphNode> nodes(8);
    std::size_t count = nodes.size();
    OK(cuGraphNodeGetDependentNodes(node, nodes.data(), nullptr, &count));
    nodes.resize(count);
    return nodes;
  }
};

TEST_F(Results, EveryTypeHasEveryReduction) {
  ON_RANKS(3);
  expect_reductions<std::int8_t>(ncclInt8);
  expect_reductions<std::uint8_t>(ncclUint8);
  expect_reductions<std::int32_t>(ncclInt32);
  expect_reductions<std::uint32_t>(ncclUint32);
  expect_reductions<std::int64_t>(ncclInt64);
  expect_reductions<std::uint64_t>(ncclUint64);
  expect_reductions<__half>(ncclFloat16);
  expect_reductions<float>(ncclFloat32);
  expect_reductions<double>(ncclFloat64);
  expect_reductions<__nv_bfloat16>(ncclBfloat16);
  expect_reductions<__nv_fp8_e4m3>(ncclFloat8e4m3);
  expect_reductions<__nv_fp8_e5m2>(ncclFloat8e5m2);
}

TEST_F(Results, IntegersWrapAndKnowTheirSign) {
  ON_RANKS(3);
  EXPECT_EQ(reduced(ncclInt32, 4, ncclSum, {0x7fffffff, 1, 1}), 0x80000001U);
  EXPECT_EQ(reduced(ncclInt8, 1, ncclMin, {1, 0xff, 2}), 0xffU);
  EXPECT_EQ(reduced(ncclUint8, 1, ncclMin, {1, 0xff, 2}), 1U);
  EXPECT_EQ(reduced(ncclInt8, 1, ncclAvg, {0xfd, 0xfd, 0}), 0xfeU);
}

TEST_F(Results, SumsGoInRankOrderAndRoundAtEachStep) {
  ON_RANKS(3);
  // In bf16, 256 + 1 is 256, and 2 + 256 is 258.
  constexpr std::uint64_t one = 0x3f80;
  constexpr std::uint64_t large = 0x4380;
  EXPECT_EQ(reduced(ncclBfloat16, 2, ncclSum, {large, one, one}), large);
  EXPECT_EQ(reduced(ncclBfloat16, 2, ncclSum, {one, one, large}), large + 1);
}

TEST_F(Results, EightRanksStayInStepThroughGraphsAndEagerCalls) {
  ON_RANKS(8);
  warm_up();
  void* gathered = upload(words(size));
  CUgraphExec exec = instantiate(capture([&] {
    OK(ncclAllGather(word_pointer(), gathered, 1, ncclUint32, comm, stream));
    OK(sum_word());
  }));
  for (unsigned step = 0; step < 20; ++step) {
    write(word, step + rank);
    OK(cuGraphLaunch(exec, stream));
    OK(sum_word());
    words expected(size);
    std::iota(expected.begin(), expected.end(), step);
    ASSERT_EQ(read(word), 8 * (8 * step + 28));
    ASSERT_EQ(download(gathered, size), expected);
  }
}

TEST_F(Results, MessagesLargerThanASocketHoldsCrossEachOther) {
  ON_RANKS(2);
  words own(3 * mebibyte);
  words others(own.size());
  std::iota(own.begin(), own.end(), rank * 7);
  std::iota(others.begin(), others.end(), (1 - rank) * 7);
  void* buffer = upload(own);
  OK(ncclGroupStart());
  OK(ncclSend(buffer, own.size(), ncclUint32, 1 - rank, comm, stream));
  OK(ncclRecv(buffer, own.size(), ncclUint32, 1 - rank, comm, stream));
  OK(ncclGroupEnd());
  EXPECT_TRUE(download(buffer, own.size()) == others);
}

TEST_F(Results, UnalignedBuffersKeepTheirNeighbours) {
  ON_RANKS(2);
  char* buffer = static_cast<char*>(upload(words(6, 0x01010101)));
  OK(ncclAllReduce(buffer + 1, buffer + 1, 21, ncclUint8, ncclSum, comm, stream));
  EXPECT_EQ(download(buffer, 6),
            (words{0x02020201, 0x02020202, 0x02020202, 0x02020202, 0x02020202, 0x01010202}));
}

TEST_F(Results, AGroupSpansStreamsCommunicatorsAndSendsToOneself) {
  ON_RANKS(4);
  ncclComm_t pair = nullptr;
  OK(ncclCommSplit(comm, rank % 2, 0, &pair, nullptr));
  CUstream other = make_stream();
  auto* values = static_cast<unsigned*>(upload({0, 0}));
  write(word, 1);
  OK(launch(store, reinterpret_cast<CUdeviceptr>(values), rank, other));
  OK(ncclGroupStart());
  OK(ncclSend(word_pointer(), 1, ncclUint32, rank, comm, stream));
  OK(sum_word());
  OK(ncclRecv(values + 1, 1, ncclUint32, rank, comm, stream));
  OK(ncclAllReduce(values, values, 1, ncclUint32, ncclSum, pair, other));
  OK(ncclGroupEnd());
  OK(launch(append, word, 9, other));
  OK(cuStreamSynchronize(other));
  EXPECT_EQ(read(word), 49U);
  EXPECT_EQ(download(values, 2), (words{rank % 2 == 0 ? 2U : 4U, 1}));
  OK(ncclCommDestroy(pair));
}

TEST_F(Results, ARankWithNoColourGetsNoCommunicator) {
  ON_RANKS(2);
  ncclComm_t part = comm;
  OK(ncclCommSplit(comm, rank == 0 ? NCCL_SPLIT_NOCOLOR : 3, 0, &part, nullptr));
  EXPECT_EQ(part == nullptr, rank == 0);
  OK(ncclCommDestroy(part));
}

TEST_F(Results, ACaptureGetsOneRootWaitAndARecordThatTheStreamDoesNotFollow) {
  ON_RANKS(2);
  warm_up();
  for (int round = 0; round < 2; ++round) {
    std::map<CUgraphNodeType, std::vector<CUgraphNode>> nodes;
    for (CUgraphNode node : nodes_of(capture([&] {
           OK(sum_word());
           OK(sum_word());
           OK(launch(append, word, 1));
         }))) {
      nodes[type_of(node)].push_back(node);
    }
    const std::vector<CUgraphNode>& records = nodes[CU_GRAPH_NODE_TYPE_EVENT_RECORD];
    EXPECT_EQ(nodes[CU_GRAPH_NODE_TYPE_HOST].size(), 2U);
    EXPECT_EQ(nodes[CU_GRAPH_NODE_TYPE_WAIT_EVENT].size(), 1U);
    ASSERT_EQ(records.size(), 2U);
    EXPECT_EQ(dependents_of(records[0]), std::vector{records[1]});
    EXPECT_TRUE(dependents_of(records[1]).empty());
  }
}

TEST_F(Results, CallsOnParallelBranchesRunInTheOrderOfIssue) {
  ON_RANKS(2);
  warm_up();
  CUstream branch = make_stream();
  CUevent event = make_event();
  CUgraph graph = capture([&] {
    OK(cuEventRecord(event, stream));
    OK(cuStreamWaitEvent(branch, event, 0));
    OK(launch(store, word, rank + 2));
    OK(sum_word());
    OK(ncclAllReduce(word_pointer(), word_pointer(), 1, ncclUint32, ncclProd, comm, branch));
    OK(cuEventRecord(event, branch));
    OK(cuStreamWaitEvent(stream, event, 0));
  });
  EXPECT_EQ(run(instantiate(graph)), 25U);
}

TEST_F(Results, ItAllocatesEvenUnderCaptureAndGivesEverythingBack) {
  if (!is_child()) {
    for (const outcome& result : run_ranks(2)) expect_passed(result);
    return;
  }
  void* buffer = upload(words(100'000, 1));
  const auto census = [] {
    std::vector<unsigned long long> counts;
    for (const char* kind : {"allocations", "bytes", "libraries", "streams", "events"})
      counts.push_back(medusa_emulator_live_count(kind));
    return counts;
  };
  const auto before = census();
  OK(join());
  warm_up();
  const auto connected = census();
  EXPECT_GT(connected[0], before[0]);
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(ncclAllReduce(buffer, buffer, 100'000, ncclUint32, ncclSum, comm, stream));
  OK(end_capture());
  EXPECT_GT(census()[0], connected[0]);
  OK(ncclCommFinalize(comm));
  OK(ncclCommDestroy(std::exchange(comm, nullptr)));
  EXPECT_EQ(census(), before);
}

// Rank 1's namespace makes the pair, moves one end to rank 0's, and says so through the pipe.
constexpr const char* two_namespaces = R"(
  set -eo pipefail
  export MEDUSA_TEST_RANKS=2 NCCL_COMM_ID=192.0.2.1:29500 NCCL_MULTI_RANK_GPU_ENABLE=1 outer=$$
  unshare --net bash -ec '
    ip link add veth1 type veth peer name veth0 netns $outer
    ip address add 192.0.2.2/24 dev veth1; ip link set veth1 up; echo
    MEDUSA_TEST_RANK=1 NCCL_SOCKET_IFNAME= exec "$@" >&2' bash "$@" | {
    read -r; ip address add 192.0.2.1/24 dev veth0; ip link set veth0 up; ip link set lo up
    MEDUSA_TEST_RANK=0 NCCL_SOCKET_IFNAME=^lo exec "$@"
  })";

TEST_F(Results, RanksMeetAcrossTwoNetworkNamespaces) {
  if (!is_child()) {
    const command isolated{"unshare", "--map-root-user", "--net", "bash", "-c"};
    const outcome probe = testing::run(isolated + command{"ip link add veth0 type veth peer name veth1"});
    if (probe.status != 0) GTEST_SKIP() << "cannot make a veth pair in a new namespace: " << probe.err;
    expect_passed(
        testing::run(isolated + command{two_namespaces, "bash"} + child_command(), child_environment({})));
    return;
  }
  OK(join());
  write(word, rank + 1);
  OK(sum_word());
  EXPECT_EQ(read(word), 3U);
}

}  // namespace
}  // namespace medusa::testing
