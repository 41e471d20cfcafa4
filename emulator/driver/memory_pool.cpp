// Stream-ordered allocation, and allocation nodes. A pool keeps nothing in reserve: memory is taken
// at the call, and goes back to the device when the stream reaches the free.

#include "emulator/driver/address_space.hpp"
#include "emulator/driver/capture.hpp"
#include "emulator/driver/device.hpp"

namespace medusa::emulator {
namespace {

struct memory_pool : object_of<object_kind::pool, CUmemoryPool> {
  CUdevice device = 0;
  std::bitset<max_devices> users;
  std::uint64_t release_threshold = 0;
  std::array<int, 3> reuse_policies{1, 1, 1};
};

std::array<CUmemoryPool, max_devices> default_pools;
std::array<CUmemoryPool, max_devices> chosen_pools;

std::shared_ptr<memory_pool> find_pool(CUmemoryPool handle) {
  return find<memory_pool>(handle, CUDA_ERROR_INVALID_VALUE);
}

CUdevice device_at(const CUmemLocation& location) {
  require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, "the location must be a device");
  return checked_device(location.id);
}

CUdevice check_properties(const CUmemPoolProps& properties) {
  require(properties.allocType == CU_MEM_ALLOCATION_TYPE_PINNED, "the allocation type must be PINNED");
  if (properties.handleTypes != CU_MEM_HANDLE_TYPE_NONE) not_emulated("exportable memory pools");
  return device_at(properties.location);
}

CUmemoryPool make_pool(CUdevice device) {
  const auto created = create<memory_pool>();
  created->device = device;
  created->users[device] = true;
  return created->handle();
}

CUmemoryPool default_pool(CUdevice device) {
  CUmemoryPool& pool = default_pools[checked_device(device)];
  if (pool == nullptr) pool = make_pool(device);
  return pool;
}

CUmemoryPool current_pool(CUdevice device) {
  CUmemoryPool chosen = chosen_pools[checked_device(device)];
  return find_if_live<memory_pool>(chosen) ? chosen : default_pool(device);
}

shared_work make_free(CUdeviceptr address) {
  auto result = std::make_shared<free_work>();
  result->address = address;
  return result;
}

CUdeviceptr capture_allocation(stream& target, const memory_pool& pool, std::size_t size) {
  std::vector<CUmemAccessDesc> rights;
  for (CUdevice device = 0; device < device_count(); ++device) {
    if (pool.users[device])
      rights.push_back({{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
  }
  CUDA_MEM_ALLOC_NODE_PARAMS parameters{
      .accessDescs = rights.data(), .accessDescCount = rights.size(), .bytesize = size};
  parameters.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  parameters.poolProps.location = {CU_MEM_LOCATION_TYPE_DEVICE, pool.device};
  target.submit(make_allocation(parameters));
  return parameters.dptr;
}

}  // namespace

shared_work make_allocation(CUDA_MEM_ALLOC_NODE_PARAMS& parameters) {
  mapping added{.kind = memory_kind::pooled,
                .size = parameters.bytesize,
                .device = check_properties(parameters.poolProps),
                .freeable = false,
                .kept_by_graph = true};
  require(parameters.bytesize != 0, "the size is 0");
  require(parameters.accessDescCount == 0 || parameters.accessDescs != nullptr, "the access rights are null");
  auto result = std::make_shared<allocation_work>();
  result->rights.assign(parameters.accessDescs, parameters.accessDescs + parameters.accessDescCount);
  added.readers[added.device] = true;
  for (const CUmemAccessDesc& right : result->rights) added.readers[device_at(right.location)] = true;
  added.writers = added.readers;
  parameters.dptr = addresses().add(std::move(added)).begin;
  result->parameters = parameters;
  result->parameters.accessDescs = result->rights.data();
  return result;
}

shared_work make_free_node(CUdeviceptr address) {
  const mapping* found = addresses().starting_at(address);
  require(found != nullptr && found->kind == memory_kind::pooled && found->pool == nullptr,
          "a graph can free only what an allocation node allocated");
  return make_free(address);
}

allocation_work::~allocation_work() {
  mapping* kept = addresses().starting_at(parameters.dptr);
  if (kept == nullptr) return;
  kept->kept_by_graph = false;
  if (!kept->memory) addresses().remove(kept->begin);
}

void allocation_work::run(context& /*runner*/) const {
  const driver_lock lock;
  mapping& kept = given(addresses().starting_at(parameters.dptr));
  kept.memory.reset();
  kept.memory = physical_memory::on_device(kept.device, kept.size, false);
}

void free_work::run(context& /*runner*/) const {
  const driver_lock lock;
  release_pooled(address);
}

namespace api {

void mem_alloc_from_pool_async(CUdeviceptr* address, std::size_t size, CUmemoryPool handle, CUstream in) {
  const auto target = stream_for_work(in);
  const auto pool = find_pool(handle);
  given(address) = 0;
  if (size == 0) return;
  if (target->capturing) {
    *address = capture_allocation(*target, *pool, size);
    return;
  }
  refuse_if_unsafe();
  // A GPU reuses memory whose free is earlier in the stream. Here that free must happen first.
  if (round_up(size, granularity) > settings().memory - memory_charge::used(pool->device))
    target->synchronize();
  *address = addresses()
                 .add({.kind = memory_kind::pooled,
                       .size = size,
                       .memory = physical_memory::on_device(pool->device, size, false),
                       .device = pool->device,
                       .pool = handle,
                       .readers = pool->users,
                       .writers = pool->users})
                 .begin;
}

void mem_alloc_async(CUdeviceptr* address, std::size_t size, CUstream in) {
  mem_alloc_from_pool_async(address, size, current_pool(find_stream(in)->owner->device), in);
}

void mem_free_async(CUdeviceptr address, CUstream in) {
  const auto target = stream_for_work(in);
  if (address == 0) return;
  if (target->capturing) return target->submit(make_free_node(address));
  refuse_if_unsafe();
  mapping* found = addresses().starting_at(address);
  require(found != nullptr && found->freeable &&
              (found->kind == memory_kind::pooled || found->kind == memory_kind::device),
          "no allocation starts at the address");
  found->freeable = false;
  if (found->kind == memory_kind::pooled) return target->submit(make_free(address));
  target->enqueue([address, owner = found->owner] {
    if (!owner->destroyed) addresses().remove(address);
  });
}

void device_get_default_mem_pool(CUmemoryPool* pool, CUdevice device) { given(pool) = default_pool(device); }
void device_get_mem_pool(CUmemoryPool* pool, CUdevice device) { given(pool) = current_pool(device); }

void device_set_mem_pool(CUdevice device, CUmemoryPool pool) {
  require(find_pool(pool)->device == checked_device(device), "the pool is another device's");
  chosen_pools[device] = pool;
}

void mem_pool_create(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  CUmemoryPool& result = given(pool);
  result = make_pool(check_properties(given(properties)));
}

void mem_pool_destroy(CUmemoryPool handle) {
  const auto pool = find_pool(handle);
  require(default_pools[pool->device] != handle, "a default pool cannot be destroyed");
  retire(pool->id);
}

void mem_pool_trim_to(CUmemoryPool handle, std::size_t /*bytes_to_keep*/) { find_pool(handle); }

void mem_pool_set_attribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  const auto pool = find_pool(handle);
  if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
    pool->release_threshold = given(static_cast<cuuint64_t*>(value));
  } else if (attribute >= 1 && attribute <= pool->reuse_policies.size()) {
    pool->reuse_policies[attribute - 1] = given(static_cast<int*>(value));
  } else {
    not_emulated("this memory pool attribute");
  }
}

void mem_pool_get_attribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  const auto pool = find_pool(handle);
  if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
    given(static_cast<cuuint64_t*>(value)) = pool->release_threshold;
  } else if (attribute >= 1 && attribute <= pool->reuse_policies.size()) {
    given(static_cast<int*>(value)) = pool->reuse_policies[attribute - 1];
  } else if (attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT ||
             attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) {
    cuuint64_t& used = given(static_cast<cuuint64_t*>(value)) = 0;
    for (const auto& [begin, allocation] : addresses().mappings)
      used += allocation.pool == handle ? allocation.size : 0;
  } else {
    not_emulated("this memory pool attribute");
  }
}

void mem_pool_set_access(CUmemoryPool handle, const CUmemAccessDesc* rights, std::size_t count) {
  const auto pool = find_pool(handle);
  require(rights != nullptr, "the access rights are null");
  std::bitset<max_devices> users = pool->users;
  for (std::size_t at = 0; at < count; ++at) users[device_at(rights[at].location)] = rights[at].flags != 0;
  require(users[pool->device], "a pool's own device keeps its access", CUDA_ERROR_INVALID_DEVICE);
  pool->users = users;
  for (auto& [begin, allocation] : addresses().mappings) {
    if (allocation.pool == handle) allocation.readers = allocation.writers = users;
  }
}

}  // namespace api
}  // namespace medusa::emulator
