// The attributes of kernel nodes: what the driver tells of them, and what a node that is built again gets.

#include <cstring>

#include "tests/contract/fixture.hpp"

extern "C" const unsigned char cluster_fatbin[];

namespace medusa::testing {
namespace {

class KernelNodes : public driver_test {
 protected:
  CUgraphNode captured_node(CUfunction kernel, const std::vector<CUlaunchAttribute>& attributes = {}) {
    return nodes_of(capture([&] { OK(launch_with(kernel, attributes, blocks)); })).at(0);
  }

  CUDA_KERNEL_NODE_PARAMS parameters_for(CUfunction kernel) {
    arguments_.address = word;
    CUDA_KERNEL_NODE_PARAMS parameters = node_parameters(kernel, arguments_);
    parameters.gridDimX = blocks;
    return parameters;
  }

  CUgraphNode added_node(CUgraph graph, CUfunction kernel) {
    const CUDA_KERNEL_NODE_PARAMS parameters = parameters_for(kernel);
    CUgraphNode added = nullptr;
    OK(cuGraphAddKernelNode(&added, graph, nullptr, 0, &parameters));
    return added;
  }

  static CUkernelNodeAttrValue attribute_of(CUgraphNode node, CUkernelNodeAttrID id) {
    CUkernelNodeAttrValue value{};
    OK(cuGraphKernelNodeGetAttribute(node, id, &value));
    return value;
  }

  static CUresult ask_for(CUgraphNode node, CUkernelNodeAttrID id) {
    CUkernelNodeAttrValue value{};
    return cuGraphKernelNodeGetAttribute(node, id, &value);
  }

  // Does with one attribute of a launch what capture and restore do, unless the driver refuses to tell it.
  void expect_to_carry_over(const CUlaunchAttribute& given, std::size_t bytes) {
    SCOPED_TRACE("attribute " + std::to_string(given.id));
    CUgraphNode captured = captured_node(store, {given});
    if (ask_for(captured, given.id) != CUDA_SUCCESS) return;
    const CUkernelNodeAttrValue told = attribute_of(captured, given.id);
    observe("a node tells attribute " + std::to_string(given.id) + " as it was launched",
            std::memcmp(told.pad, given.value.pad, bytes) == 0);
    CUgraph graph = make_graph();
    CUgraphNode added = added_node(graph, store);
    OK(cuGraphKernelNodeSetAttribute(added, given.id, &told));
    EXPECT_EQ(std::memcmp(told.pad, attribute_of(added, given.id).pad, bytes), 0);
    EXPECT_EQ(run(instantiate(graph)), 1U);
  }

  static bool has_clusters() { return attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH) != 0; }

  static constexpr unsigned blocks = 16;

 private:
  word_arguments arguments_{0, 1};
};

class Clusters : public KernelNodes {
 protected:
  void SetUp() override {
    KernelNodes::SetUp();
    if (!has_clusters()) GTEST_SKIP() << "no clusters";
    CUmodule loaded = nullptr;
    OK(cuModuleLoadData(&loaded, cluster_fatbin));
    at_end([=] { cuModuleUnload(loaded); });
    OK(cuModuleGetFunction(&any_cluster, loaded, "any_cluster"));
    OK(cuModuleGetFunction(&cluster_of_two, loaded, "cluster_of_two"));
  }

  static constexpr CUkernelNodeAttrID size = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  CUfunction any_cluster = nullptr;
  CUfunction cluster_of_two = nullptr;
};

TEST_F(KernelNodes, TheDriverTellsTheAttributesThatResultsDependOn) {
  CUgraphNode node = captured_node(store);
  EXPECT_EQ(ask_for(node, CU_LAUNCH_ATTRIBUTE_COOPERATIVE), CUDA_SUCCESS);
  if (has_clusters()) {
    EXPECT_EQ(ask_for(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION), CUDA_SUCCESS);
  }
}

TEST_F(KernelNodes, ARefusedGetterCallsTheAttributeInvalidOrUnsupported) {
  CUgraphNode node = captured_node(store);
  for (int id = 1; id <= CU_LAUNCH_ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING; ++id) {
    const CUresult status = ask_for(node, static_cast<CUkernelNodeAttrID>(id));
    EXPECT_TRUE(status == CUDA_SUCCESS || status == CUDA_ERROR_INVALID_VALUE ||
                status == CUDA_ERROR_NOT_SUPPORTED)
        << "attribute " << id << " gave " << ::testing::PrintToString(status);
  }
  observe_quirk("no-serialization-getter",
                ask_for(node, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) != CUDA_SUCCESS);
  observe_quirk("no-preferred-cluster-getter",
                ask_for(node, CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION) != CUDA_SUCCESS);
}

TEST_F(KernelNodes, WhatAGetterTellsCanBeSetOnANewNode) {
  expect_to_carry_over({.id = CU_LAUNCH_ATTRIBUTE_PRIORITY, .value = {.priority = -1}}, sizeof(int));
  expect_to_carry_over({.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value = {.cooperative = 1}}, sizeof(int));
  expect_to_carry_over(
      {.id = CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, .value = {.sharedMemCarveout = 50}},
      sizeof(unsigned));
  const CUaccessPolicyWindow window{reinterpret_cast<void*>(word), 256, 0.5F, CU_ACCESS_PROPERTY_PERSISTING,
                                    CU_ACCESS_PROPERTY_STREAMING};
  expect_to_carry_over(
      {.id = CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW, .value = {.accessPolicyWindow = window}},
      offsetof(CUaccessPolicyWindow, missProp) + sizeof window.missProp);
  if (!has_clusters()) return;
  expect_to_carry_over({.id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
                        .value = {.memSyncDomain = CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE}},
                       sizeof(CUlaunchMemSyncDomain));
  expect_to_carry_over({.id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP, .value = {.memSyncDomainMap = {0, 0}}},
                       sizeof(CUlaunchMemSyncDomainMap));
  expect_to_carry_over({.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
                        .value = {.clusterSchedulingPolicyPreference = CU_CLUSTER_SCHEDULING_POLICY_SPREAD}},
                       sizeof(CUclusterSchedulingPolicy));
  expect_to_carry_over({.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                        .value = {.programmaticStreamSerializationAllowed = 1}},
                       sizeof(int));
}

TEST_F(Clusters, AFunctionTellsItsCompiledSizeAndANodeTellsThatOrZero) {
  int width = 0;
  OK(cuFuncGetAttribute(&width, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, cluster_of_two));
  EXPECT_EQ(width, 2);
  const unsigned told = attribute_of(captured_node(cluster_of_two), size).clusterDim.x;
  observe("a captured node's width, for a compiled width of 2", told);
  EXPECT_TRUE(told == 0 || told == 2) << told;
  observe("a captured node's width, for no cluster",
          attribute_of(captured_node(any_cluster), size).clusterDim.x);
}

TEST_F(Clusters, ANodeCanBeGivenItsCompiledSizeAndThenAnotherKernel) {
  CUgraph graph = make_graph();
  CUgraphNode node = added_node(graph, cluster_of_two);
  const CUkernelNodeAttrValue two{.clusterDim = {2, 1, 1}};
  OK(cuGraphKernelNodeSetAttribute(node, size, &two));
  EXPECT_EQ(run(instantiate(graph)), 2U);
  const CUDA_KERNEL_NODE_PARAMS other = parameters_for(any_cluster);
  OK(cuGraphKernelNodeSetParams(node, &other));
  OK(cuGraphKernelNodeSetAttribute(node, size, &two));
  EXPECT_EQ(run(instantiate(graph)), 2U);
}

TEST_F(Clusters, ARewrittenNodeMayKeepTheLastKernelsCompiledSize) {
  CUgraph graph = make_graph();
  CUgraphNode node = added_node(graph, cluster_of_two);
  EXPECT_EQ(run(instantiate(graph)), 2U);
  const CUDA_KERNEL_NODE_PARAMS other = parameters_for(any_cluster);
  OK(cuGraphKernelNodeSetParams(node, &other));
  observe_quirk("node-keeps-compiled-cluster", run(instantiate(graph)) == 2);
}

TEST_F(Clusters, ANodeWithOverEightBlocksNeedsTheOptIn) {
  const CUkernelNodeAttrValue sixteen{.clusterDim = {16, 1, 1}};
  CUgraph refused = make_graph();
  observe("before the opt-in",
          cuGraphKernelNodeSetAttribute(added_node(refused, any_cluster), size, &sixteen));
  OK(cuFuncSetAttribute(any_cluster, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
  CUgraph graph = make_graph();
  OK(cuGraphKernelNodeSetAttribute(added_node(graph, any_cluster), size, &sixteen));
  EXPECT_EQ(run(instantiate(graph)), 16U);
}

// Medusa never updates an executable graph, and this is one of the reasons.
TEST_F(Clusters, AnUpdateMayIgnoreAChangeOfSize) {
  const auto graph_with = [&](unsigned width) {
    return capture([&] {
      OK(launch_with(any_cluster, {{.id = size, .value = {.clusterDim = {width, 1, 1}}}}, blocks));
    });
  };
  CUgraphExec exec = instantiate(graph_with(2));
  CUgraphExecUpdateResultInfo outcome{};
  observe("updating from 2 blocks to 4", cuGraphExecUpdate(exec, graph_with(4), &outcome));
  const unsigned ran_with = run(exec);
  observe("the cluster's size afterwards", ran_with);
  EXPECT_TRUE(ran_with == 2 || ran_with == 4) << ran_with;
}

}  // namespace
}  // namespace medusa::testing
