// Multicast objects. They can be created, shared, bound and mapped, and their calls are checked as cuda.h
// describes.

#include "emulator/driver/multicast.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <thread>

#include "emulator/driver/address_space.hpp"
#include "emulator/driver/device.hpp"
#include "emulator/driver/quirks.hpp"

namespace medusa::emulator {
namespace {

// A part of one device's memory that a part of the object stands for. Only that device's process writes it.
struct binding {
  enum class state : std::uint32_t { unused, being_written, bound };

  [[nodiscard]] bool overlaps(std::uint64_t begin, std::uint64_t bytes) const {
    return now == state::bound && begin < offset + size && offset < begin + bytes;
  }

  std::atomic<state> now = state::unused;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::uint64_t memory_offset = 0;
  physical_memory::locator memory;
};

// This lies in memory that all processes with a handle share.
struct team {
  [[nodiscard]] bool includes(int machine_device) const { return (members >> machine_device & 1U) != 0; }
  [[nodiscard]] bool is_complete() const { return std::popcount(members.load()) >= size; }

  // Returns a binding of the device that overlaps these offsets, or null.
  [[nodiscard]] binding* find(int machine_device, std::uint64_t offset, std::uint64_t bytes) {
    auto& own = bindings[machine_device];
    const auto found =
        std::ranges::find_if(own, [&](const binding& one) { return one.overlaps(offset, bytes); });
    return found != own.end() ? &*found : nullptr;
  }

  int size = 0;
  std::atomic<unsigned> members = 0;  // a bit for each device of the machine
  std::array<std::array<binding, 64>, max_devices> bindings{};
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

void add_binding(memory_handle& multicast, std::uint64_t offset,
                 const std::shared_ptr<physical_memory>& memory, std::uint64_t memory_offset,
                 std::uint64_t size) {
  const physical_memory::description& about = memory->about();
  team& joined = team_of(multicast);
  require(about.multicast_size == 0, "a multicast object is not memory");
  require(joined.includes(about.machine_device), "the memory's device has not been added");
  require(multicast.memory->about().properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE ||
              about.properties.requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE,
          "a shareable multicast object takes only shareable memory");
  check_part(memory_offset, size, about.size);
  require(joined.find(about.machine_device, offset, size) == nullptr,
          "the device has bound memory to a part of this range already");
  auto& own = joined.bindings[about.machine_device];
  const auto taken = std::ranges::find_if(own, [](binding& one) {
    auto expected = binding::state::unused;
    return one.now.compare_exchange_strong(expected, binding::state::being_written);
  });
  require(taken != own.end(), "the device has no binding left for this object", CUDA_ERROR_OUT_OF_MEMORY);
  taken->offset = offset;
  taken->size = size;
  taken->memory_offset = memory_offset;
  taken->memory = memory->where();
  multicast.bound[about.token] = memory;
  taken->now = binding::state::bound;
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

std::vector<bound_byte> bound_at(memory_handle& multicast, std::uint64_t offset, CUdevice user) {
  team& joined = team_of(multicast);
  if (!joined.includes(machine_index(user))) return {};
  std::vector<bound_byte> copies;
  for (int device = 0; device < static_cast<int>(max_devices); ++device) {
    if (!joined.includes(device)) continue;
    const binding* found = joined.find(device, offset, 1);
    if (found == nullptr) return {};
    std::shared_ptr<physical_memory>& memory = multicast.bound[found->memory.token];
    if (!memory) memory = physical_memory::located(found->memory);
    if (!memory) return {};
    copies.push_back({memory, found->memory_offset + offset - found->offset});
  }
  return copies;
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
  add_binding(*multicast, offset, find_handle(memory)->memory, memory_offset, size);
}

void multicast_bind_addr(CUmemGenericAllocationHandle handle, std::size_t offset, CUdeviceptr address,
                         std::size_t size, unsigned long long flags) {
  const auto multicast = ready_to_bind(handle, offset, size, flags);
  const mapping* found = addresses().containing(address);
  require(found != nullptr && found->memory &&
              (found->kind == memory_kind::mapped || found->kind == memory_kind::pooled),
          "only memory from cuMemCreate or a pool can be bound");
  check_part(address, size, found->end());
  add_binding(*multicast, offset, found->memory, address - found->begin, size);
}

void multicast_unbind(CUmemGenericAllocationHandle handle, CUdevice device, std::size_t offset,
                      std::size_t size) {
  const auto multicast = find_multicast(handle);
  team& joined = team_of(*multicast);
  require(joined.includes(machine_index(device)), "the device has not been added");
  check_part(offset, size, multicast->memory->about().multicast_size);
  binding* found = joined.find(machine_index(device), offset, size);
  require(found != nullptr && found->offset == offset && found->size == size,
          "the offset and size must be those of a binding");
  const std::uint64_t token = found->memory.token;
  found->now = binding::state::unused;
  const auto still_binds = [&](const binding& one) {
    return one.now == binding::state::bound && one.memory.token == token;
  };
  if (std::ranges::none_of(joined.bindings[machine_index(device)], still_binds))
    multicast->bound.erase(token);
}

}  // namespace api
}  // namespace medusa::emulator
