#include "runtime/driver/devices.hpp"

#include <array>
#include <filesystem>

#include "runtime/driver/objects.hpp"

namespace medusa {
namespace {

int attribute(CUdevice ordinal, CUdevice_attribute which) {
  int value = 0;
  const CUresult status = MEDUSA_TRY(cuDeviceGetAttribute, &value, which, ordinal);
  if (status == CUDA_ERROR_INVALID_VALUE) return 0;  // the driver is older than the attribute
  check_status("cuDeviceGetAttribute", status);
  return value;
}

}  // namespace

gpu examine_gpu(CUdevice ordinal) {
  std::array<char, 256> name{};
  MEDUSA_CUDA(cuDeviceGetName, name.data(), name.size() - 1, ordinal);
  gpu found{.ordinal = ordinal};
  found.model = fmt::format("{} (sm_{}{}, {} SMs)", name.data(),
                            attribute(ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                            attribute(ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                            attribute(ordinal, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
  found.maps_host_pointers =
      attribute(ordinal, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) != 0;
  found.has_virtual_memory = attribute(ordinal, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) != 0;
  if (!found.has_virtual_memory) return found;

  // Like cuMemAlloc's memory, ours can be shared with other processes and with network adapters.
  found.allocation.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  found.allocation.location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal};
  if (attribute(ordinal, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) != 0) {
    found.allocation.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  }
  found.allocation.allocFlags.gpuDirectRDMACapable =
      attribute(ordinal, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0;
  std::size_t granule = 0;
  MEDUSA_CUDA(cuMemGetAllocationGranularity, &granule, &found.allocation, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  found.granule = granule;
  return found;
}

// No driver call returns the driver's release, but NVIDIA installs its library as libcuda.so.<release>.
std::string driver_description() {
  int version = 0;
  MEDUSA_CUDA(cuDriverGetVersion, &version);
  std::string cuda = fmt::format("CUDA {}.{}", version / 1000, version % 1000 / 10);
  const std::optional<loaded_object> object = object_at(function_address(called_function::cuInit));
  if (!object) return cuda;
  std::error_code ignored;
  const std::string name = std::filesystem::canonical(object->path, ignored).filename();
  constexpr std::string_view prefix = "libcuda.so.";
  if (name.starts_with(prefix) && name.size() >= prefix.size() + std::string_view("535.54").size()) {
    return fmt::format("{} ({})", name.substr(prefix.size()), cuda);
  }
  const std::string id = file_id(object->path);
  return fmt::format("build {} ({})", id.substr(id.find(' ') + 1, 12), cuda);
}

std::optional<std::uint32_t> device_table::of_context(CUcontext context) {
  if (context == nullptr) return std::nullopt;
  const std::lock_guard lock(mutex_);
  if (const auto known = known_context(context)) return known;

  CUdevice ordinal = 0;
  {
    const context_scope scope(context);
    MEDUSA_CUDA(cuCtxGetDevice, &ordinal);
  }
  const std::uint32_t device = known_ordinal(ordinal).value_or(entries_.size());
  if (device == entries_.size()) entries_.push_back({examine_gpu(ordinal)});
  if (entries_[device].context != nullptr) return std::nullopt;
  entries_[device].context = context;
  return device;
}

std::optional<std::uint32_t> device_table::known_context(CUcontext context) const {
  const std::lock_guard lock(mutex_);
  for (std::uint32_t device = 0; context != nullptr && device < entries_.size(); ++device) {
    if (entries_[device].context == context) return device;
  }
  return std::nullopt;
}

std::optional<std::uint32_t> device_table::known_ordinal(CUdevice ordinal) const {
  const std::lock_guard lock(mutex_);
  for (std::uint32_t device = 0; device < entries_.size(); ++device) {
    if (entries_[device].hardware.ordinal == ordinal) return device;
  }
  return std::nullopt;
}

std::uint32_t device_table::count() const {
  const std::lock_guard lock(mutex_);
  return entries_.size();
}

const gpu& device_table::at(std::uint32_t device) const {
  const std::lock_guard lock(mutex_);
  if (device >= entries_.size()) fail("the program has not used {} GPUs", device + 1);
  return entries_[device].hardware;
}

bool device_table::has_context(std::uint32_t device) const { return context_or_null(device) != nullptr; }

CUcontext device_table::context_or_null(std::uint32_t device) const {
  const std::lock_guard lock(mutex_);
  return device < entries_.size() ? entries_[device].context : nullptr;
}

CUcontext device_table::context(std::uint32_t device) const {
  const std::lock_guard lock(mutex_);
  if (!has_context(device)) fail("the context on GPU {} has been destroyed", at(device).ordinal);
  return entries_[device].context;
}

std::vector<device_record> device_table::describe() const {
  const std::lock_guard lock(mutex_);
  std::vector<device_record> records;
  records.reserve(entries_.size());
  for (const entry& one : entries_) {
    records.push_back({one.hardware.model, one.hardware.ordinal - entries_.front().hardware.ordinal});
  }
  return records;
}

CUstream device_table::stream(std::uint32_t device) {
  const std::lock_guard lock(mutex_);
  CUcontext owner = context(device);
  if (entries_[device].stream == nullptr) {
    const context_scope scope(owner);
    MEDUSA_CUDA(cuStreamCreate, &entries_[device].stream, CU_STREAM_NON_BLOCKING);
  }
  return entries_[device].stream;
}

namespace {

// The host's buffer must stay valid until the copy has ended, so this waits again if the first wait fails.
void finish(CUstream stream) {
  const CUresult status = MEDUSA_TRY(cuStreamSynchronize, stream);
  if (status == CUDA_SUCCESS) return;
  MEDUSA_CLEAN(cuStreamSynchronize, stream);
  throw driver_error("cuStreamSynchronize", status);
}

}  // namespace

std::string device_table::read(std::uint32_t device, range addresses) {
  std::string bytes(addresses.size, '\0');
  copy(device, address_of(bytes.data()), device, addresses);
  return bytes;
}

void device_table::write(std::uint32_t device, std::uint64_t address, std::string_view bytes) {
  copy(device, address, device, {address_of(bytes.data()), bytes.size()});
}

void device_table::copy(std::uint32_t device, std::uint64_t to, std::uint32_t from_device, range from) {
  if (from.size == 0) return;
  const context_scope scope(context(device));
  CUstream own = stream(device);
  if (from_device == device) {
    MEDUSA_CUDA(cuMemcpyAsync, to, from.address, from.size, own);
  } else {
    MEDUSA_CUDA(cuMemcpyPeerAsync, to, context(device), from.address, context(from_device), from.size, own);
  }
  finish(own);
}

void device_table::forget_context(std::uint32_t device) {
  const std::lock_guard lock(mutex_);
  entries_.at(device).context = nullptr;
  entries_.at(device).stream = nullptr;
}

}  // namespace medusa
