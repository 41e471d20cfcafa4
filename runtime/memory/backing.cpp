#include "runtime/memory/backing.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include "runtime/memory/address_plan.hpp"
#include "support/scope_exit.hpp"
#include "support/settings.hpp"

namespace medusa {
namespace {

constexpr int unused_pages = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

[[noreturn]] void refuse(range addresses) {
  fail<range_taken>("something else is using the address range {:#x} to {:#x}. Capture with another {} or {}",
                    addresses.address, addresses.end(), settings::range_base, settings::range_size);
}

CUmemAccessDesc access_for(CUdevice ordinal, bool allowed) {
  return {{CU_MEM_LOCATION_TYPE_DEVICE, ordinal},
          allowed ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE};
}

}  // namespace

void reserve_range(range addresses) {
  // The driver and older kernels take the address as a hint, and may succeed with another.
  const range host = address_plan::host_part(addresses);
  void* const pages =
      mmap(pointer_to(host.address), host.size, PROT_NONE, unused_pages | MAP_FIXED_NOREPLACE, -1, 0);
  if (pages == MAP_FAILED) refuse(addresses);
  scope_exit undo([&] { munmap(pages, host.size); });
  if (address_of(pages) != host.address) refuse(addresses);

  const range device = address_plan::device_part(addresses);
  CUdeviceptr reserved = 0;
  const CUresult status = MEDUSA_TRY(cuMemAddressReserve, &reserved, device.size, 0, device.address, 0);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) refuse(addresses);
  check_status("cuMemAddressReserve", status);
  if (reserved != device.address) {
    MEDUSA_CLEAN(cuMemAddressFree, reserved, device.size);
    refuse(addresses);
  }
  undo.dismiss();
}

void release_range(range addresses) {
  const range host = address_plan::host_part(addresses);
  munmap(pointer_to(host.address), host.size);
  MEDUSA_CLEAN(cuMemAddressFree, addresses.address, address_plan::device_part(addresses).size);
}

void pin_pages(range pages) {
  void* const start = pointer_to(pages.address);
  if (mprotect(start, pages.size, PROT_READ | PROT_WRITE) != 0) fail_with_errno("cannot map pinned memory");
  scope_exit undo([&] { unpin_pages(pages, false); });
  MEDUSA_CUDA(cuMemHostRegister, start, pages.size,
              CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  undo.dismiss();
}

void unpin_pages(range pages, bool still_registered) {
  void* const start = pointer_to(pages.address);
  if (still_registered) MEDUSA_CLEAN(cuMemHostUnregister, start);
  madvise(start, pages.size, MADV_DONTNEED);
  mprotect(start, pages.size, PROT_NONE);
}

void block_table::use(range addresses, std::uint32_t device, const descriptor* imported) {
  if (const auto found = blocks_.find(addresses.address); found != blocks_.end()) {
    ++found->second.users;
    return;
  }
  const gpu& hardware = devices_.at(device);
  CUmemGenericAllocationHandle handle = 0;
  if (imported != nullptr) {
    MEDUSA_CUDA(cuMemImportFromShareableHandle, &handle, pointer_to(imported->get()),
                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  } else {
    MEDUSA_CUDA(cuMemCreate, &handle, addresses.size, &hardware.allocation, 0);
  }
  scope_exit release([&] { MEDUSA_CLEAN(cuMemRelease, handle); });
  MEDUSA_CUDA(cuMemMap, addresses.address, addresses.size, 0, handle, 0);
  scope_exit unmap([&] { MEDUSA_CLEAN(cuMemUnmap, addresses.address, addresses.size); });

  std::vector<CUmemAccessDesc> access{access_for(hardware.ordinal, true)};
  for (const CUdevice reader : readers_of(device)) access.push_back(access_for(reader, true));
  MEDUSA_CUDA(cuMemSetAccess, addresses.address, addresses.size, access.data(),
              imported != nullptr ? 1 : access.size());

  blocks_[addresses.address] = {addresses.size, handle, device, 1, imported != nullptr};
  if (imported == nullptr) held_ += addresses.size;
  unmap.dismiss();
  release.dismiss();
}

void block_table::drop(std::uint64_t address) {
  block& used = blocks_.at(address);
  if (--used.users != 0) return;
  MEDUSA_CLEAN(cuMemUnmap, address, used.size);
  MEDUSA_CLEAN(cuMemRelease, used.handle);
  if (!used.imported) held_ -= used.size;
  blocks_.erase(address);
}

descriptor block_table::share(std::uint64_t address) const {
  int number = -1;
  MEDUSA_CUDA(cuMemExportToShareableHandle, &number, blocks_.at(address).handle,
              CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  fcntl(number, F_SETFD, FD_CLOEXEC);
  return descriptor(number);
}

void block_table::set_peer_access(CUdevice reader, std::uint32_t owner, bool allowed) {
  if (reader == devices_.at(owner).ordinal) return;
  if (allowed) {
    readers_[owner].insert(reader);
  } else {
    readers_[owner].erase(reader);
  }
  const CUmemAccessDesc access = access_for(reader, allowed);
  for (const auto& [address, one] : blocks_) {
    if (one.device == owner && !one.imported) MEDUSA_CUDA(cuMemSetAccess, address, one.size, &access, 1);
  }
}

std::set<CUdevice> block_table::readers_of(std::uint32_t owner) const {
  const auto found = readers_.find(owner);
  return found == readers_.end() ? std::set<CUdevice>() : found->second;
}

void block_table::forget_peers(std::uint32_t device) {
  readers_.erase(device);
  for (auto& [owner, readers] : readers_) readers.erase(devices_.at(device).ordinal);
}

}  // namespace medusa
