// Multicast objects. They can be created, shared, bound and mapped, and their calls are checked as cuda.h
// describes. No kernel can use one, so a binding has no effect.

#include <atomic>
#include <bit>
#include <chrono>
#include <thread>

#include "emulator/driver/address_space.hpp"
#include "emulator/driver/device.hpp"
#include "emulator/driver/quirks.hpp"
#include "emulator/driver/virtual_memory.hpp"

namespace medusa::emulator {
namespace {

// This lies in memory that all processes with a handle share.
struct team {
  [[nodiscard]] bool includes(int machine_device) const { return (members >> machine_device & 1U) != 0; }
  [[nodiscard]] bool is_complete() const { return std::popcount(members.load()) >= size; }

  int size = 0;
  std::atomic<unsigned> members = 0;  // a bit for each device of the machine
};

team& team_of(const memory_handle& multicast) { return *reinterpret_cast<team*>(multicast.memory->bytes()); }

void check_properties(const CUmulticastObjectProp& properties) {
  require(has(quirk::multicast), "the devices have no multicast", CUDA_ERROR_NOT_SUPPORTED);
  require(properties.numDevices >= 1 && properties.numDevices <= static_cast<unsigned>(settings().devices),
          "the machine has no such number of devices");
  require(properties.flags == 0, "the flags must be 0");
  require(properties.handleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
          "only POSIX descriptors can be exported", CUDA_ERROR_NOT_SUPPORTED);
}

std::shared_ptr<memory_handle> find_multicast(CUmemGenericAllocationHandle handle) {
  auto found = find_handle(handle);
  require(found->is_multicast(), "the handle is not a multicast object's");
  return found;
}

void check_part(std::uint64_t offset, std::uint64_t size, std::uint64_t whole) {
  require(size != 0 && size % granularity == 0 && offset % granularity == 0,
          "the offset and size must be multiples of the granularity");
  require(offset <= whole && size <= whole - offset, "the range runs past the end");
}

void check_binding(const memory_handle& multicast, const physical_memory::description& bound) {
  require(bound.multicast_size == 0, "a multicast object is not memory");
  require(team_of(multicast).includes(bound.machine_device), "the memory's device has not been added");
  require(multicast.memory->about().properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE ||
              bound.properties.requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE,
          "a shareable multicast object takes only shareable memory");
}

std::shared_ptr<memory_handle> ready_to_bind(CUmemGenericAllocationHandle handle, std::uint64_t offset,
                                             std::uint64_t size, unsigned long long flags) {
  auto multicast = find_multicast(handle);
  require(flags == 0, "the flags must be 0");
  check_part(offset, size, multicast->memory->about().multicast_size);
  wait_for_team(*multicast);
  return multicast;
}

}  // namespace

void wait_for_team(const memory_handle& multicast) {
  while (!team_of(multicast).is_complete()) {
    const driver_unlock unlocked;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

namespace api {

void multicast_get_granularity(std::size_t* result, const CUmulticastObjectProp* properties,
                               CUmulticastGranularity_flags option) {
  check_properties(given(properties));
  require(option <= CU_MULTICAST_GRANULARITY_RECOMMENDED, "unknown option");
  given(result) = granularity;
}

void multicast_create(CUmemGenericAllocationHandle* handle, const CUmulticastObjectProp* properties) {
  CUmemGenericAllocationHandle& result = given(handle);
  check_properties(given(properties));
  check_part(0, properties->size, UINT64_MAX);
  auto state = physical_memory::for_multicast(
      properties->size, sizeof(team), static_cast<CUmemAllocationHandleType>(properties->handleTypes));
  new (state->bytes()) team{static_cast<int>(properties->numDevices)};
  result = make_handle(std::move(state), 0);
}

void multicast_add_device(CUmemGenericAllocationHandle handle, CUdevice device) {
  team& joined = team_of(*find_multicast(handle));
  require(!joined.includes(machine_index(device)) && !joined.is_complete(),
          "the device has been added already, or the team is complete");
  joined.members |= 1U << machine_index(device);
}

void multicast_bind_mem(CUmemGenericAllocationHandle handle, std::size_t offset,
                        CUmemGenericAllocationHandle memory, std::size_t memory_offset, std::size_t size,
                        unsigned long long flags) {
  const auto multicast = ready_to_bind(handle, offset, size, flags);
  const physical_memory::description& bound = find_handle(memory)->memory->about();
  check_binding(*multicast, bound);
  check_part(memory_offset, size, bound.size);
}

void multicast_bind_addr(CUmemGenericAllocationHandle handle, std::size_t offset, CUdeviceptr address,
                         std::size_t size, unsigned long long flags) {
  const auto multicast = ready_to_bind(handle, offset, size, flags);
  const mapping* found = addresses().containing(address);
  require(found != nullptr && found->memory &&
              (found->kind == memory_kind::mapped || found->kind == memory_kind::pooled),
          "only memory from cuMemCreate or a pool can be bound");
  check_binding(*multicast, found->memory->about());
  check_part(address, size, found->end());
}

void multicast_unbind(CUmemGenericAllocationHandle handle, CUdevice device, std::size_t offset,
                      std::size_t size) {
  const auto multicast = find_multicast(handle);
  require(team_of(*multicast).includes(machine_index(device)), "the device has not been added");
  check_part(offset, size, multicast->memory->about().multicast_size);
}

}  // namespace api
}  // namespace medusa::emulator
