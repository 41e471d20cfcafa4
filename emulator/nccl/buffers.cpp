#include "emulator/nccl/buffers.hpp"

#include <algorithm>

namespace medusa::emulator::nccl {
namespace {

constexpr std::size_t window_alignment = 4096;
constexpr std::size_t window_handle_bytes = 64;

void give_peers_access(CUdeviceptr address, std::size_t size, CUdevice owner) {
  int devices = 0;
  driver().device_count(&devices);
  for (CUdevice device = 0; device < devices; ++device) {
    int is_peer = 1;
    if (device != owner) driver().can_access_peer(&is_peer, device, owner);
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (is_peer != 0) driver().set_access(address, size, &access, 1);
  }
}

// Peers map a window's memory through its VMM handle, which cuMemAlloc's memory does not have.
void check_window(CUdeviceptr address, std::size_t size) {
  CUdeviceptr base = 0;
  std::size_t mapped = 0;
  driver().address_range(&base, &mapped, address);
  CUmemGenericAllocationHandle memory = 0;
  driver().retain_memory(&memory, reinterpret_cast<void*>(base));
  driver().release_memory(memory);
  require(size <= mapped - (address - base), cause::argument, "the window runs past the end of its mapping");
  require((address - base) % window_alignment == 0, cause::argument,
          "the window is not aligned to 4096 bytes");
}

}  // namespace

CUdeviceptr allocate_shareable(std::size_t size) {
  require(size != 0 && size < 1ULL << 48, cause::argument, "the size is zero or too large");
  CUdevice device = 0;
  driver().current_device(&device);
  const CUmemAllocationProp properties{CU_MEM_ALLOCATION_TYPE_PINNED,
                                       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                       {CU_MEM_LOCATION_TYPE_DEVICE, device}};
  std::size_t granule = 0;
  driver().granularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
  size = (size + granule - 1) / granule * granule;
  owned<CUmemGenericAllocationHandle, &driver_table::release_memory> memory;
  driver().create_memory(&memory.handle, size, &properties, 0);
  CUdeviceptr address = 0;
  driver().reserve(&address, size, granule, 0, 0);
  driver().map(address, size, 0, memory.handle, 0);
  give_peers_access(address, size, device);
  memory.handle = 0;  // as in NVIDIA's library, the handle is released only when the memory is freed
  return address;
}

void free_shareable(CUdeviceptr address) {
  CUmemGenericAllocationHandle memory = 0;
  driver().retain_memory(&memory, reinterpret_cast<void*>(address));
  driver().release_memory(memory);
  std::size_t size = 0;
  driver().address_range(nullptr, &size, address);
  driver().unmap(address, size);
  driver().release_memory(memory);
  driver().free_reservation(address, size);
}

void* registered_buffers::add_buffer(CUdeviceptr address, std::size_t size) {
  registration& added = all_.emplace_back();
  added.kind = registration_kind::buffer;
  added.address = address;
  added.size = size;
  return added.handle();
}

// NVIDIA's library would leave the other ranks waiting for one that fails. Here they fail too.
void* registered_buffers::add_window(mesh& peers, CUdeviceptr address, std::size_t size, int flags) {
  if (!peers.is_on_one_host()) return nullptr;
  std::optional<failure> refusal;
  try {
    check_window(address, size);
  } catch (const failure& error) {
    refusal = error;
  }
  const std::array<std::uint64_t, 2> own{refusal ? 0 : size, static_cast<std::uint64_t>(flags)};
  const auto all = peers.gather(own);
  if (refusal) throw failure(*refusal);
  require(std::count(all.begin(), all.end(), own) == peers.size(), cause::usage,
          "another rank's window has failed, or has another size or other flags");
  std::list<registration> added(1);
  registration& window = added.front();
  window.kind = registration_kind::window;
  window.address = address;
  window.size = size;
  driver().allocate(&window.window.handle, window_handle_bytes);
  all_.splice(all_.end(), added);
  return window.handle();
}

void registered_buffers::remove(const void* handle, registration_kind kind) {
  if (handle == nullptr) return;
  const auto found = std::find_if(all_.begin(), all_.end(), [&](registration& one) {
    return one.kind == kind && one.handle() == handle;
  });
  require(found != all_.end(), cause::usage, "the handle is not one of this communicator's");
  all_.erase(found);
}

registration_kind registered_buffers::kind_at(const void* pointer) const {
  registration_kind found = registration_kind::none;
  for (const registration& one : all_) {
    if (reinterpret_cast<CUdeviceptr>(pointer) - one.address < one.size) found = std::max(found, one.kind);
  }
  return found;
}

}  // namespace medusa::emulator::nccl
