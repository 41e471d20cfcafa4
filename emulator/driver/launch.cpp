// Checks kernel launches, and hands them to the PTX interpreter.

#include <algorithm>
#include <cstring>

#include "emulator/driver/address_space.hpp"
#include "emulator/driver/capture.hpp"
#include "emulator/driver/device.hpp"
#include "emulator/driver/module.hpp"
#include "emulator/driver/multicast.hpp"
#include "emulator/driver/quirks.hpp"
#include "emulator/ptx/grid_workspace.hpp"

namespace medusa::emulator {
namespace {

// The memory that one launch sees. What it has found stays alive until the launch ends.
class launch_memory final : public ptx::global_memory {
 public:
  explicit launch_memory(const context& user) : user_(user) {}

  [[nodiscard]] std::optional<ptx::region> find(std::uint64_t address) const override {
    for (std::size_t at = known_count_.load(std::memory_order_acquire); at-- > 0;) {
      if (address >= known_[at].begin && address < known_[at].end) return known_[at];
    }
    const driver_lock lock;
    const mapping* found = addresses().containing(address);
    const CUmemAccess_flags access =
        found != nullptr ? found->access_from(user_) : CU_MEM_ACCESS_FLAGS_PROT_NONE;
    if (access == CU_MEM_ACCESS_FLAGS_PROT_NONE || !found->memory) return std::nullopt;
    hold(found->memory);
    const auto [begin, end] = found->memory->prepare_around(address - found->begin);
    const ptx::region result{found->begin + begin, found->begin + std::min(end, found->size),
                             found->memory->bytes() + begin, access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (const std::size_t count = known_count_; count < known_.size()) {
      known_[count] = result;
      known_count_.store(count + 1, std::memory_order_release);
    }
    return result;
  }

  [[nodiscard]] std::vector<std::byte*> find_copies(std::uint64_t address, unsigned size,
                                                    bool writes) const override {
    const driver_lock lock;
    const mapping* found = addresses().containing(address);
    if (found == nullptr || !found->handle || !found->handle->is_multicast() ||
        !(writes ? found->writers : found->readers)[user_.device]) {
      return {};
    }
    std::vector<std::byte*> copies;
    // An access that would leave its granule is misaligned, which the interpreter reports.
    const std::uint64_t within = std::min<std::uint64_t>(size, granularity - address % granularity);
    for (const bound_byte& one : bound_at(*found->handle, address - found->begin, user_.device)) {
      hold(one.memory);
      copies.push_back(one.memory->prepare(one.offset, within, false));
    }
    return copies;
  }

  [[nodiscard]] bool multicasts_plain_stores() const override { return has(quirk::plain_multicast_stores); }

 private:
  void hold(const std::shared_ptr<physical_memory>& memory) const {
    if (std::ranges::find(held_, memory) == held_.end()) held_.push_back(memory);
  }

  const context& user_;
  mutable std::array<ptx::region, 64> known_;  // appended to under the lock, and read without it
  mutable std::atomic<std::size_t> known_count_ = 0;
  mutable std::vector<std::shared_ptr<physical_memory>> held_;
};

CUresult status_of(ptx::fault_kind kind) {
  switch (kind) {
    case ptx::fault_kind::invalid_ptx: return CUDA_ERROR_INVALID_PTX;
    case ptx::fault_kind::unsupported_instruction: return CUDA_ERROR_ILLEGAL_INSTRUCTION;
    case ptx::fault_kind::illegal_address: return CUDA_ERROR_ILLEGAL_ADDRESS;
    case ptx::fault_kind::misaligned_address: return CUDA_ERROR_MISALIGNED_ADDRESS;
    case ptx::fault_kind::assertion: return CUDA_ERROR_ASSERT;
    default: return CUDA_ERROR_LAUNCH_FAILED;
  }
}

std::uint64_t volume(const dimensions& size) { return std::uint64_t{size[0]} * size[1] * size[2]; }

bool within(const dimensions& size, const dimensions& most) {
  return std::equal(size.begin(), size.end(), most.begin(),
                    [](unsigned one, unsigned limit) { return one >= 1 && one <= limit; });
}

dimensions requested_cluster(const kernel_attributes& attributes) {
  const auto size = attributes.get(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim;
  return {size.x, size.y, size.z};
}

void check_cluster(const kernel_work& launch, const function_settings& chosen) {
  const auto check = [](bool condition, const char* reason) {
    require(condition, reason, CUDA_ERROR_INVALID_CLUSTER_SIZE);
  };
  const dimensions required = required_cluster(launch.target->info(), chosen);
  dimensions size = requested_cluster(launch.attributes);
  if (size == dimensions{}) size = required;
  if (size == dimensions{}) return;
  check(required == dimensions{} || size == required,
        "the cluster size is not the one that the function requires");
  check(has_clusters() || volume(size) == 1, "clusters need compute capability 9.0");
  check(within(size, {16, 16, 16}) && volume(size) <= (chosen.non_portable_clusters != 0 ? 16 : 8),
        "a cluster has at most 8 blocks, or 16 with the non-portable opt-in");
  for (std::size_t axis = 0; axis < 3; ++axis)
    check(launch.grid[axis] % size[axis] == 0, "the grid is not whole clusters");
}

void read_packed(kernel_work::argument_block& into, void** extra) {
  const void* buffer = nullptr;
  const std::size_t* size = nullptr;
  for (; extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    require(extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER || extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE,
            "unknown key in `extra`");
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = extra[1];
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) size = static_cast<const std::size_t*>(extra[1]);
  }
  if (into.bytes.empty() && (size == nullptr || *size == 0)) return;
  require(buffer != nullptr && size != nullptr, "`extra` lacks the buffer or its size");
  // A struct of the arguments may end in padding that the kernel does not count.
  require(*size >= into.bytes.size(), "the buffer is smaller than the kernel's parameters");
  require(*size <= round_up(into.bytes.size(), 64), "the buffer is larger than the kernel's parameters",
          CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
  into.packed = true;
  into.size = *size;
  into.bytes.assign(static_cast<const std::byte*>(buffer), static_cast<const std::byte*>(buffer) + *size);
  into.pointers = {CU_LAUNCH_PARAM_BUFFER_POINTER, into.bytes.data(), CU_LAUNCH_PARAM_BUFFER_SIZE, &into.size,
                   CU_LAUNCH_PARAM_END};
}

std::shared_ptr<kernel_work::argument_block> read_arguments(const ptx::kernel_info& info, void** separate,
                                                            void** extra) {
  require(separate == nullptr || extra == nullptr, "both kernelParams and extra are given");
  auto block = std::make_shared<kernel_work::argument_block>();
  block->bytes.resize(info.parameter_bytes);
  if (extra != nullptr) {
    read_packed(*block, extra);
    return block;
  }
  require(separate != nullptr || info.parameters.empty(), "the kernel's arguments are missing");
  block->pointers.reserve(info.parameters.size());
  for (const ptx::parameter& parameter : info.parameters) {
    const void* value = separate[block->pointers.size()];
    require(value != nullptr, "an argument is null");
    block->pointers.push_back(std::memcpy(block->bytes.data() + parameter.offset, value, parameter.size));
  }
  return block;
}

bool is_event_attribute(CUlaunchAttributeID id) {
  return id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT || id == CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT;
}

// Kernels do not overlap here, so an event that may come early comes when the kernel ends.
void record_launch_event(const CUlaunchAttribute& attribute, stream& target) {
  const bool programmatic = attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT;
  const auto recorded = find<event>(attribute.value.programmaticEvent.event);
  record_event(*recorded, target);
  for (CUgraphEdgeData& edge : recorded->captured.edges) {
    const bool at_start = !programmatic || attribute.value.programmaticEvent.triggerAtBlockStart != 0;
    edge.from_port =
        at_start ? CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER : CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    edge.type = programmatic ? CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC : CU_GRAPH_DEPENDENCY_TYPE_DEFAULT;
  }
}

// The bytes of the union that an attribute uses. The rest is whatever was on the caller's stack.
std::size_t value_bytes(CUlaunchAttributeID id) {
  switch (id) {
    case CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW:
      return offsetof(CUaccessPolicyWindow, missProp) + sizeof(CUaccessProperty);
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
    case CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION: return sizeof(dimensions);
    case CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP: return sizeof(CUlaunchMemSyncDomainMap);
    case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
    case CU_LAUNCH_ATTRIBUTE_PRIORITY:
    case CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN:
    case CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE:
    case CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
    case CU_LAUNCH_ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING: return sizeof(int);
    default: fail(CUDA_ERROR_INVALID_VALUE, "a kernel has no such attribute");
  }
}

}  // namespace

CUlaunchAttributeValue kernel_attributes::get(CUlaunchAttributeID id) const {
  value_bytes(id);
  for (const CUlaunchAttribute& one : values_) {
    if (one.id == id) return one.value;
  }
  CUlaunchAttributeValue value{};
  if (id == CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP && has_clusters()) value.memSyncDomainMap.remote = 1;
  return value;
}

void kernel_attributes::set(CUlaunchAttributeID id, const CUlaunchAttributeValue& value) {
  CUlaunchAttribute kept{.id = id};
  std::memcpy(&kept.value, &value, value_bytes(id));
  if (id == CU_LAUNCH_ATTRIBUTE_PRIORITY)
    kept.value.priority = std::clamp(value.priority, greatest_stream_priority, 0);
  std::erase_if(values_, [&](const CUlaunchAttribute& one) { return one.id == id; });
  values_.push_back(kept);
}

void kernel_work::validate() const {
  const ptx::kernel_info& info = target->info();
  const function_settings& chosen = target->settings_for(through_kernel);
  require(!target->placed->unloaded, "the function's module is unloaded", CUDA_ERROR_INVALID_HANDLE);
  require(within(grid, {INT32_MAX, 65535, 65535}), "the grid is empty or too large");
  require(within(block, {1024, 1024, 64}) && volume(block) <= std::min(1024U, info.max_threads),
          "the block is empty or too large");
  require(info.required_block[0] == 0 || block == info.required_block,
          "the block is not the one that the kernel requires");
  require(shared_bytes <= static_cast<unsigned>(dynamic_shared_limit(info, chosen)),
          "more dynamic shared memory than MAX_DYNAMIC_SHARED_SIZE_BYTES allows");
  check_cluster(*this, chosen);
  if (attributes.get(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative == 0) return;
  const int resident = multiprocessors * blocks_that_fit(info, static_cast<int>(volume(block)), shared_bytes);
  require(volume(grid) <= static_cast<std::uint64_t>(resident), "the blocks cannot all be resident",
          CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
}

void kernel_work::run(context& runner) const {
  const ptx::kernel_info& info = target->info();
  if (target->placed->unloaded) {
    throw failure(CUDA_ERROR_ILLEGAL_INSTRUCTION,
                  "kernel " + info.name + " runs after its module was unloaded");
  }
  dimensions cluster = requested_cluster(attributes);
  if (cluster == dimensions{}) cluster = implied_cluster;
  const launch_memory memory(*target->owner);
  ptx::launch work{.kernel = target->index,
                   .grid = grid,
                   .block = block,
                   .cluster = cluster == dimensions{} ? dimensions{1, 1, 1} : cluster,
                   .dynamic_shared_bytes = shared_bytes,
                   .parameters = std::span(arguments->bytes).first(info.parameter_bytes),
                   .variable_addresses = target->placed->variables,
                   .memory = &memory,
                   .cancel = &runner.stopped,
                   .order_seed = settings().untidy ? std::optional(random_number()) : std::nullopt};
  ptx::grid_workspace workspace;
  if (attributes.get(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative != 0) workspace.attach_to(work);
  try {
    target->placed->code->run(work);
  } catch (const ptx::fault& error) {
    const std::string name = "kernel " + info.name;
    const std::string reason = error.what();
    throw failure(status_of(error.kind()), reason.starts_with(name) ? reason : name + ": " + reason);
  }
}

std::shared_ptr<kernel_work> make_kernel(const CUDA_KERNEL_NODE_PARAMS& parameters,
                                         const std::shared_ptr<context>& user) {
  auto result = std::make_shared<kernel_work>();
  std::tie(result->target, result->through_kernel) = function_or_kernel(
      parameters.func != nullptr ? parameters.func : reinterpret_cast<CUfunction>(parameters.kern), user);
  const ptx::kernel_info& info = result->target->info();
  result->grid = {parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ};
  result->block = {parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ};
  result->implied_cluster = required_cluster(info, result->target->settings_for(result->through_kernel));
  result->shared_bytes = parameters.sharedMemBytes;
  result->arguments = read_arguments(info, parameters.kernelParams, parameters.extra);
  return result;
}

namespace api {

void launch_kernel_ex(const CUlaunchConfig* config, CUfunction handle, void** arguments, void** extra) {
  const auto target = stream_for_work(given(config).hStream);
  const auto launch =
      make_kernel({handle, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                   config->blockDimY, config->blockDimZ, config->sharedMemBytes, arguments, extra},
                  target->owner);
  require(launch->through_kernel || current_context() == target->owner,
          "the function's context is not current", CUDA_ERROR_INVALID_HANDLE);
  require(config->numAttrs == 0 || config->attrs != nullptr, "the attributes are null");
  const std::span<const CUlaunchAttribute> attributes(config->attrs, config->numAttrs);
  if (target->priority != 0)
    launch->attributes.set(CU_LAUNCH_ATTRIBUTE_PRIORITY, {.priority = target->priority});
  for (const CUlaunchAttribute& attribute : attributes) {
    if (is_event_attribute(attribute.id)) {
      const auto signalled = find<event>(attribute.value.programmaticEvent.event);
      require((signalled->flags & CU_EVENT_DISABLE_TIMING) != 0, "a launch's event cannot have timing");
      require(!signalled->shared, "a launch's event cannot be an interprocess one");
    } else if (attribute.id != CU_LAUNCH_ATTRIBUTE_IGNORE) {
      launch->attributes.set(attribute.id, attribute.value);
    }
  }
  launch->validate();
  target->submit(launch);
  for (const CUlaunchAttribute& attribute : attributes) {
    if (is_event_attribute(attribute.id)) record_launch_event(attribute, *target);
  }
}

void launch_kernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream in, void** arguments,
                   void** extra) {
  const CUlaunchConfig config{grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, in};
  launch_kernel_ex(&config, handle, arguments, extra);
}

void launch_cooperative_kernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                               unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                               CUstream in, void** arguments) {
  CUlaunchAttribute cooperative{.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value = {.cooperative = 1}};
  const CUlaunchConfig config{grid_x,  grid_y,       grid_z, block_x,      block_y,
                              block_z, shared_bytes, in,     &cooperative, 1};
  launch_kernel_ex(&config, handle, arguments, nullptr);
}

}  // namespace api
}  // namespace medusa::emulator
