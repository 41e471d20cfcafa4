#include "runtime/memory/backing.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <cerrno>
#include <system_error>

#include "runtime/memory/address_plan.hpp"
#include "support/scope_exit.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

constexpr int unused_pages = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

[[noreturn]] void refuse(range addresses) {
  fail<range_taken>("something else is using the address range {:#x} to {:#x}. Capture with another {} or {}",
                    addresses.address, addresses.end(), settings::range_base, settings::range_size);
}

// The kernel or the driver has said that it is out of memory. A reservation takes no memory, but it counts
// against the limit on the address space.
[[noreturn]] void refuse_for_size(range addresses, const char* refuser) {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    fail<range_taken>(
        "the process's limit on its address space (ulimit -v) is {}, which leaves no room to reserve {} of "
        "addresses. Raise the limit, or capture with a smaller {}",
        size_text(limit.rlim_cur), size_text(addresses.size), settings::range_size);
  }
  fail<range_taken>("{} has no room for the address range {:#x} to {:#x}. Capture with another {} or {}",
                    refuser, addresses.address, addresses.end(), settings::range_base, settings::range_size);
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
  if (pages == MAP_FAILED) {
    const int cause = errno;
    if (cause == EEXIST) refuse(addresses);
    if (cause == ENOMEM) refuse_for_size(addresses, "the kernel");
    fail<range_taken>("the kernel refuses to reserve the address range {:#x} to {:#x}: {}", addresses.address,
                      addresses.end(), std::generic_category().message(cause));
  }
  scope_exit undo([&] { munmap(pages, host.size); });
  if (address_of(pages) != host.address) refuse(addresses);

  const range device = address_plan::device_part(addresses);
  CUdeviceptr reserved = 0;
  const CUresult status = MEDUSA_TRY(cuMemAddressReserve, &reserved, device.size, 0, device.address, 0);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) refuse_for_size(addresses, "the driver");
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

// The pages are shared, as the driver's own pinned pages are. After a fork, Linux before 5.9 and older
// releases of gVisor give the parent a copy of a private page when it writes, and the GPU keeps using the
// original.
void pin_pages(range pages) {
  void* const start = pointer_to(pages.address);
  scope_exit undo([&] { unpin_pages(pages, false); });
  if (mmap(start, pages.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != start)
    fail_with_errno("cannot map pinned memory");
  MEDUSA_CUDA(cuMemHostRegister, start, pages.size,
              CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  undo.dismiss();
}

void unpin_pages(range pages, bool still_registered) {
  void* const start = pointer_to(pages.address);
  if (still_registered) MEDUSA_CLEAN(cuMemHostUnregister, start);
  [[maybe_unused]] const void* const emptied =
      mmap(start, pages.size, PROT_NONE, unused_pages | MAP_FIXED, -1, 0);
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
  // Imported memory may lie on a third GPU, which a reader need not be able to reach.
  for (std::size_t i = 1; imported != nullptr && i < access.size(); ++i)
    MEDUSA_TRY(cuMemSetAccess, addresses.address, addresses.size, &access[i], 1);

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
  const block& shared = blocks_.at(address);
  const context_scope scope(devices_.context(shared.device));  // the thread that serves peers has none
  int number = -1;
  MEDUSA_CUDA(cuMemExportToShareableHandle, &number, shared.handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
              0);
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
    if (one.device != owner || (!allowed && one.copiers.contains(reader))) continue;
    const CUresult status = MEDUSA_TRY(cuMemSetAccess, address, one.size, &access, 1);
    if (!one.imported) check_status("cuMemSetAccess", status);
  }
}

// If the two GPUs cannot reach each other, this fails, and the driver then refuses the program's copy.
bool block_table::allow_copies(std::uint64_t address, CUdevice copier) {
  block& used = blocks_.at(address);
  const CUmemAccessDesc access = access_for(copier, true);
  if (!used.copiers.contains(copier) &&
      MEDUSA_TRY(cuMemSetAccess, address, used.size, &access, 1) == CUDA_SUCCESS)
    used.copiers.insert(copier);
  return used.copiers.contains(copier);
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
