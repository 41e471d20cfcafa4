// What the driver's getters tell of a graph and its kernels.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/driver/driver.hpp"
#include "serialization/records.hpp"

namespace medusa::live {

struct attribute_layout {
  CUlaunchAttributeID id;
  std::size_t bytes;  // without padding
};

// The launch attributes that are missing here belong to streams, or become edges.
inline constexpr std::array<attribute_layout, 12> node_attributes{{
    {CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW,
     offsetof(CUaccessPolicyWindow, missProp) + sizeof(CUaccessProperty)},
    {CU_LAUNCH_ATTRIBUTE_COOPERATIVE, sizeof(int)},
    {CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 3 * sizeof(unsigned)},
    {CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE, sizeof(CUclusterSchedulingPolicy)},
    {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, sizeof(int)},
    {CU_LAUNCH_ATTRIBUTE_PRIORITY, sizeof(int)},
    {CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP, sizeof(CUlaunchMemSyncDomainMap)},
    {CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, sizeof(CUlaunchMemSyncDomain)},
    {CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION, 3 * sizeof(unsigned)},
    {CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE, sizeof(int)},
    {CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, sizeof(unsigned)},
    {CU_LAUNCH_ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING, sizeof(unsigned)},
}};

// The opt-in to large clusters comes before the sizes that need it.
inline constexpr std::array settable_attributes{CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                                CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                                CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                                                CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
                                                CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
                                                CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
                                                CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE};

[[nodiscard]] constexpr bool is_cluster_size(CUfunction_attribute attribute) {
  return attribute >= CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH &&
         attribute <= CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH;
}

// False if this driver or GPU lacks the attribute that `call` asked for. Throws on any other failure.
[[nodiscard]] bool has_attribute(const char* call, CUresult status);

// Reads those of the settable attributes that this GPU has. Unless `kernel` is null, the CUkernel's value of
// each comes first, and then the function's. The context of GPU `ordinal` must be current.
[[nodiscard]] std::vector<function_attribute> attributes_of(CUfunction function, CUkernel kernel,
                                                            CUdevice ordinal);

using cluster_size = std::array<unsigned, 3>;

// Returns the cluster size that is compiled into a kernel or has been set on it, or zeros. `kernel` may be
// null. The function's context must be current.
[[nodiscard]] cluster_size required_cluster(CUfunction function, CUkernel kernel);

// Reads one attribute of a kernel node, whose kernel requires the cluster size `required`. That size stands
// in if the node tells of none. Returns nothing if the driver refuses to tell an attribute that no result
// depends on, and throws if it refuses another.
[[nodiscard]] std::optional<CUlaunchAttributeValue> attribute_of(CUgraphNode node, CUlaunchAttributeID id,
                                                                 const cluster_size& required);

[[nodiscard]] std::vector<CUgraphNode> nodes_of(CUgraph graph);
[[nodiscard]] std::vector<parameter> parameters_of(CUfunction function);
// The buffer in a launch's `extra`, or nothing if that holds an unknown kind of argument.
[[nodiscard]] std::optional<std::string_view> packed_arguments(void** extra);

// As the driver lists them.
struct listed_edges {
  std::vector<CUgraphNode> from;
  std::vector<CUgraphNode> to;
  std::vector<CUgraphEdgeData> data;
};

[[nodiscard]] listed_edges list_edges(CUgraph graph);

struct graph_edges {
  std::vector<edge> all;  // sorted
  // `from` and `to` of the edges into nodes with several, in the order in which each such node lists them.
  // cuGraphExecUpdate pairs the nodes of two graphs by that order.
  std::vector<std::uint32_t> joins;
};

// Nodes are numbered by their places in `nodes`, which are all of the graph's.
[[nodiscard]] graph_edges edges_of(CUgraph graph, const std::vector<CUgraphNode>& nodes);

}  // namespace medusa::live
