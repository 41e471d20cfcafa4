#include "capture/kernel_nodes.hpp"

#include <algorithm>
#include <cstring>

#include "runtime/graphs/live_nodes.hpp"

namespace medusa {
namespace {

bool is_zero(std::string_view bytes) { return bytes.find_first_not_of('\0') == std::string_view::npos; }

// Calls `visit` with the id and the bytes of each node attribute that this driver and GPU have.
void visit_attributes(CUgraphNode handle, const live::cluster_size& required, auto visit) {
  for (const auto& [id, bytes] : live::node_attributes) {
    if (const auto value = live::attribute_of(handle, id, required))
      visit(static_cast<std::uint32_t>(id), std::string_view(value->pad, bytes));
  }
}

class fresh_node_refused : public std::exception {};

// Defaults are not all zeros, and depend on the GPU. So they are read from a fresh node, which is what
// a restore starts from.
std::vector<node_attribute> default_attributes(CUDA_KERNEL_NODE_PARAMS launch, CUcontext context) {
  const context_scope scope(context);
  CUgraph handle = nullptr;
  MEDUSA_CUDA(cuGraphCreate, &handle, 0);
  const owned_graph probe(handle);
  if (launch.kern != nullptr) launch.func = nullptr;
  if (launch.kernelParams != nullptr) launch.extra = nullptr;
  launch.sharedMemBytes = 0;  // the program may have lowered the limit since it made its node
  CUgraphNode fresh = nullptr;
  if (MEDUSA_TRY(cuGraphAddKernelNode, &fresh, handle, nullptr, 0, &launch) != CUDA_SUCCESS)
    throw fresh_node_refused();
  std::vector<node_attribute> defaults;
  visit_attributes(fresh, {}, [&](std::uint32_t id, std::string_view value) {
    defaults.push_back({id, std::string(value)});
  });
  return defaults;
}

std::string packed_arguments(void** extra) {
  const std::optional<std::string_view> packed = live::packed_arguments(extra);
  if (!packed) fail<unsaveable>("it has an unknown kind of extra argument");
  return std::string(*packed);
}

std::string listed_arguments(void** values, const std::vector<parameter>& parameters) {
  if (values == nullptr && !parameters.empty()) fail<unsaveable>("the driver does not tell its arguments");
  std::size_t end = 0;
  for (const auto [offset, size] : parameters) end = std::max<std::size_t>(end, offset + size);
  std::string arguments(end, '\0');
  for (std::size_t i = 0; i < parameters.size(); ++i)
    std::memcpy(&arguments[parameters[i].offset], values[i], parameters[i].size);
  return arguments;
}

}  // namespace

std::vector<node_attribute> kernel_node_reader::changed_attributes(CUgraphNode handle,
                                                                   const CUDA_KERNEL_NODE_PARAMS& launch,
                                                                   std::uint32_t kernel,
                                                                   const describer& user) {
  if (defaults_.size() <= kernel) defaults_.resize(kernel + 1);
  if (!defaults_[kernel]) {
    try {
      defaults_[kernel] = tables_.node_defaults(
          kernel, [&](CUcontext context) { return default_attributes(launch, context); });
    } catch (const fresh_node_refused&) {
      // The refusal may be due to this node alone, so it is not cached for later stages.
      defaults_[kernel] = std::make_shared<const std::vector<node_attribute>>();
    }
  }
  const std::vector<node_attribute>& defaults = *defaults_[kernel];
  auto next = defaults.begin();  // the node's attributes come in the order of the defaults
  const auto is_default = [&](std::uint32_t id, std::string_view value) {
    const auto found = next != defaults.end() && next->id == id
                           ? next++
                           : std::ranges::find(defaults, id, &node_attribute::id);
    // A cluster's size is saved even if the kernel requires it. That makes it part of the graph's shape,
    // so that a restore never rewrites a node into one with another cluster size.
    if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) return is_zero(value);
    // With no fresh node to compare with, zero is taken as the default. The exception is the map of memory
    // domains, whose default is not zero.
    if (defaults.empty()) return id != CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP && is_zero(value);
    return found != defaults.end() && found->value == value;
  };
  std::vector<node_attribute> attributes;
  visit_attributes(handle, tables_.required_cluster(kernel), [&](std::uint32_t id, std::string_view value) {
    if (!is_default(id, value)) attributes.push_back({id, std::string(value)});
  });
  for (const node_attribute& one : attributes) {
    if (one.id == CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE)
      fail<unsaveable>("other kernels may update it through a handle");
    if (one.id != CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW) continue;
    CUaccessPolicyWindow window{};
    std::memcpy(&window, one.value.data(), one.value.size());
    if (window.num_bytes != 0 && pointers_.resolve(address_of(window.base_ptr), user).global != 0) {
      fail<unsaveable>("its access policy window lies in a global");
    }
  }
  return attributes;
}

kernel_node kernel_node_reader::read(CUgraphNode handle, const describer& user) {
  CUDA_KERNEL_NODE_PARAMS launch{};
  MEDUSA_CUDA(cuGraphKernelNodeGetParams, handle, &launch);
  kernel_node node{.kernel = tables_.kernel(launch),
                   .grid = {launch.gridDimX, launch.gridDimY, launch.gridDimZ},
                   .block = {launch.blockDimX, launch.blockDimY, launch.blockDimZ},
                   .shared_bytes = launch.sharedMemBytes,
                   .packed = launch.kernelParams == nullptr && launch.extra != nullptr};
  node.device = record_.kernels[node.kernel].device;
  node.arguments = node.packed
                       ? packed_arguments(launch.extra)
                       : listed_arguments(launch.kernelParams, record_.kernels[node.kernel].parameters);
  node.patches = pointers_.scan_arguments(node.arguments, record_.kernels[node.kernel].parameters, user);
  node.attributes = changed_attributes(handle, launch, node.kernel, user);
  return node;
}

bool kernel_node_reader::uses_freed_memory(const kernel_node& node) const {
  return std::ranges::any_of(record_.kernels[node.kernel].parameters, [&](const parameter& one) {
    std::uint64_t word = 0;
    if (one.size != sizeof word || one.offset + one.size > node.arguments.size()) return false;
    std::memcpy(&word, &node.arguments[one.offset], sizeof word);
    return pointers_.is_freed(word);
  });
}

}  // namespace medusa
