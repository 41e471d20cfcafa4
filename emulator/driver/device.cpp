#include "emulator/driver/device.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "emulator/driver/identity.hpp"
#include "emulator/driver/objects.hpp"
#include "emulator/driver/quirks.hpp"

namespace medusa::emulator {
namespace {

struct visible_devices {
  std::vector<int> indices;
};

std::vector<int>& visible() { return immortal<visible_devices>().indices; }

// The device that an index or the start of a UUID names, or -1.
int named_device(std::string_view word) {
  for (int index = 0; index < settings().devices; ++index) {
    if (word == std::to_string(index) || (word.size() >= 6 && uuid_text(index).starts_with(word)))
      return index;
  }
  return -1;
}

int bus_of(CUdevice device) { return pci_bus_of(machine_index(device)); }
std::string bus_text(CUdevice device) { return fmt::format("0000:{:02X}:00.0", bus_of(device)); }

void copy_text(char* buffer, int size, const std::string& text) {
  require(buffer != nullptr && size > 0, "the buffer is null or empty");
  buffer[text.copy(buffer, static_cast<std::size_t>(size) - 1)] = '\0';
}

// Whatever is not listed is a feature that the device lacks.
int attribute_value(CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return default_shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return max_shared_bytes();
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return max_shared_bytes() + reserved_shared_bytes;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return reserved_shared_bytes;
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    case CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT: return 32;
    case CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT: return 512;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1'000'000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 64;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
    case CU_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE: return 4 << 20;
    case CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE: return 128 << 20;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return threads_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return blocks_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return settings().architecture / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return settings().architecture % 10;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return bus_of(device);
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT: return 2;
    case CU_DEVICE_ATTRIBUTE_NUMA_ID:
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID: return -1;
    case CU_DEVICE_ATTRIBUTE_MEM_SYNC_DOMAIN_COUNT: return has_clusters() ? 4 : 1;
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED: return has_clusters() ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED: return has(quirk::multicast) ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return settings().virtual_memory ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_GPU_OVERLAP:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GLOBAL_L1_CACHE_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_LOCAL_L1_CACHE_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_COMPUTE_PREEMPTION_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: return 1;
    default: return 0;
  }
}

}  // namespace

void find_devices() {
  visible().clear();
  const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  for (int index = 0; chosen == nullptr && index < settings().devices; ++index) visible().push_back(index);
  // The list ends at the first word that names no device.
  for (std::string_view rest = chosen != nullptr ? chosen : ""; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), word.size() + 1));
    const int index = named_device(word);
    if (index < 0) break;
    require(visible_device(index) < 0, "CUDA_VISIBLE_DEVICES names a device twice",
            CUDA_ERROR_INVALID_DEVICE);
    visible().push_back(index);
  }
  require(!visible().empty(), "no device is visible", CUDA_ERROR_NO_DEVICE);
}

int device_count() { return static_cast<int>(visible().size()); }

CUdevice checked_device(CUdevice device) {
  require(device >= 0 && device < device_count(), "no such device", CUDA_ERROR_INVALID_DEVICE);
  return device;
}

int machine_index(CUdevice device) { return visible()[checked_device(device)]; }

CUdevice visible_device(int index) {
  const auto found = std::find(visible().begin(), visible().end(), index);
  return found == visible().end() ? -1 : static_cast<CUdevice>(found - visible().begin());
}

int max_shared_bytes() {
  const int architecture = settings().architecture;
  if (architecture < 80) return 64 << 10;
  if (architecture == 80 || architecture == 87) return 163 << 10;
  return architecture < 90 || architecture >= 120 ? 99 << 10 : 227 << 10;
}

namespace api {

void device_get_count(int* count) { given(count) = device_count(); }
void device_get(CUdevice* device, int ordinal) { given(device) = checked_device(ordinal); }
void device_get_uuid(CUuuid* uuid, CUdevice device) { given(uuid) = uuid_of(machine_index(device)); }
void device_get_pci_bus_id(char* text, int size, CUdevice device) { copy_text(text, size, bus_text(device)); }

void device_get_name(char* name, int size, CUdevice device) {
  checked_device(device);
  copy_text(name, size, settings().name);
}

void device_total_mem(std::size_t* bytes, CUdevice device) {
  checked_device(device);
  given(bytes) = settings().memory;
}

void device_get_attribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  require(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX, "no such attribute");
  given(value) = attribute_value(attribute, checked_device(device));
}

void device_compute_capability(int* major, int* minor, CUdevice device) {
  require(major != nullptr && minor != nullptr, "a required pointer is null");
  device_get_attribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  device_get_attribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
}

void device_get_by_pci_bus_id(CUdevice* result, const char* text) {
  require(text != nullptr, "the bus id is null");
  for (CUdevice device = 0; device < device_count(); ++device) {
    if (strcasecmp(bus_text(device).c_str(), text) != 0) continue;
    given(result) = device;
    return;
  }
  fail(CUDA_ERROR_INVALID_DEVICE, "no device has that bus id");
}

void device_can_access_peer(int* can, CUdevice device, CUdevice peer) {
  given(can) = checked_device(device) != checked_device(peer) ? 1 : 0;
}

void device_get_p2p_attribute(int* value, CUdevice_P2PAttribute attribute, CUdevice from, CUdevice to) {
  require(checked_device(from) != checked_device(to), "the devices are the same", CUDA_ERROR_INVALID_DEVICE);
  given(value) = attribute == CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED ||
                 attribute == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
}

}  // namespace api
}  // namespace medusa::emulator
