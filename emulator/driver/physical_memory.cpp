#include "emulator/driver/physical_memory.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <cwchar>

#include "emulator/driver/device.hpp"
#include "emulator/driver/errors.hpp"

namespace medusa::emulator {
namespace {

constexpr std::uint64_t chunk_bytes = 64 << 10;
constexpr std::uint64_t chunks_per_region = 512;  // bounds the search in prepare_around
constexpr std::uint64_t file_magic = 0x316d656d6173756d;

enum chunk_state : std::uint8_t { untouched, being_poisoned, usable };

// The last bytes of a memory file.
struct file_trailer {
  physical_memory::description about;
  std::uint64_t magic = file_magic;
};

std::array<std::atomic<std::uint64_t>, max_devices> used_bytes;

std::uint64_t chunk_count(std::uint64_t size) { return round_up(size, chunk_bytes) / chunk_bytes; }
std::uint64_t data_bytes(std::uint64_t size) { return round_up(size, 512); }
std::uint64_t file_bytes(std::uint64_t size) {
  return data_bytes(size) + chunk_count(size) + sizeof(file_trailer);
}

// Each word is a hash of its position, which is fast enough to cost little more than the page faults.
void fill_at_random(std::byte* bytes, std::uint64_t size) {
  std::uint64_t counter = random_number();
  for (std::uint64_t at = 0; at < size; at += sizeof counter) {
    counter += 0x9e3779b97f4a7c15;
    std::uint64_t word = (counter ^ counter >> 32) * 0xd6e8feb86659fd93;
    word ^= word >> 32;
    std::memcpy(bytes + at, &word, sizeof word);
  }
}

void fill_with_poison(std::byte* bytes, std::uint64_t size) {
  if (settings().untidy) return fill_at_random(bytes, size);
  static_assert(sizeof(wchar_t) == sizeof poison);
  std::wmemset(reinterpret_cast<wchar_t*>(bytes), static_cast<wchar_t>(poison), size / sizeof poison);
}

// Each shareable allocation holds a descriptor, which must not use up the program's.
void make_room_above(int descriptor) {
  rlimit limit{};
  if (descriptor < 256 || getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  if (static_cast<rlim_t>(descriptor) < limit.rlim_cur / 2 || limit.rlim_cur == limit.rlim_max) return;
  limit.rlim_cur = std::min(limit.rlim_max, limit.rlim_cur * 4);
  setrlimit(RLIMIT_NOFILE, &limit);
}

// -1 if there can be none, which matters only if the memory is exported later.
int make_memory_file(std::uint64_t size) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size) return -1;
  const int descriptor = memfd_create(memory_file_name, MFD_CLOEXEC);
  if (descriptor < 0) return -1;
  make_room_above(descriptor);
  if (ftruncate(descriptor, static_cast<off_t>(size)) == 0) return descriptor;
  close(descriptor);
  return -1;
}

std::byte* map_bytes(std::uint64_t size, int descriptor) {
  const int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void* bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, descriptor, 0);
  require(bytes != MAP_FAILED, "the host cannot map the memory", CUDA_ERROR_OUT_OF_MEMORY);
  return static_cast<std::byte*>(bytes);
}

}  // namespace

memory_charge::memory_charge(CUdevice device, std::uint64_t bytes) : device_(device), bytes_(bytes) {
  require(bytes <= settings().memory - used(device), "the device's memory is used up",
          CUDA_ERROR_OUT_OF_MEMORY);
  used_bytes[device] += bytes;
}

memory_charge::~memory_charge() { used_bytes[device_] -= bytes_; }

memory_charge& memory_charge::operator=(memory_charge&& other) noexcept {
  std::swap(device_, other.device_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

std::uint64_t memory_charge::used(CUdevice device) { return used_bytes[device]; }

void physical_memory::map(int descriptor) {
  descriptor_ = descriptor;
  bytes_ = map_bytes(file_bytes(about_.size), descriptor);
  mapped_bytes_ = file_bytes(about_.size);
  chunk_states_ = reinterpret_cast<std::uint8_t*>(bytes_ + data_bytes(about_.size));
}

void physical_memory::map_shareable() {
  map(make_memory_file(file_bytes(about_.size)));
  const file_trailer trailer{about_};
  std::memcpy(bytes_ + mapped_bytes_ - sizeof trailer, &trailer, sizeof trailer);
}

std::shared_ptr<physical_memory> physical_memory::on_device(CUdevice device, std::uint64_t size,
                                                            bool shareable,
                                                            const CUmemAllocationProp* properties) {
  require(size <= settings().memory, "larger than the device's memory", CUDA_ERROR_OUT_OF_MEMORY);
  std::shared_ptr<physical_memory> memory(new physical_memory);
  memory->charge_ = memory_charge(device, round_up(size, size > granularity / 2 ? granularity : 512));
  memory->about_ = {size, random_number(), machine_index(device), properties != nullptr};
  if (properties != nullptr) memory->about_.properties = *properties;
  if (shareable) {
    memory->map_shareable();
  } else {
    memory->map(-1);
  }
  return memory;
}

std::shared_ptr<physical_memory> physical_memory::for_multicast(std::uint64_t size, std::uint64_t state_bytes,
                                                                CUmemAllocationHandleType exportable) {
  std::shared_ptr<physical_memory> memory(new physical_memory);
  memory->about_ = {state_bytes, random_number(), 0, true, {.requestedHandleTypes = exportable}, size};
  memory->map_shareable();
  return memory;
}

std::shared_ptr<physical_memory> physical_memory::on_host(std::uint64_t size, bool shared, void* at) {
  const auto host_bytes = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  require(size <= host_bytes, "larger than the host's memory", CUDA_ERROR_OUT_OF_MEMORY);
  const int flags = (shared ? MAP_SHARED : MAP_PRIVATE) | (at != nullptr ? MAP_FIXED : 0);
  void* bytes =
      mmap(at, data_bytes(size), PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(bytes != MAP_FAILED, "the host cannot map the memory", CUDA_ERROR_OUT_OF_MEMORY);
  std::shared_ptr<physical_memory> memory = borrowed(bytes, size);
  if (at == nullptr) memory->mapped_bytes_ = data_bytes(size);
  fill_with_poison(memory->bytes_, data_bytes(size));
  return memory;
}

std::shared_ptr<physical_memory> physical_memory::borrowed(void* bytes, std::uint64_t size) {
  std::shared_ptr<physical_memory> memory(new physical_memory);
  memory->about_ = {size, random_number()};
  memory->bytes_ = static_cast<std::byte*>(bytes);
  return memory;
}

std::shared_ptr<physical_memory> physical_memory::imported(int descriptor) {
  struct stat status{};
  file_trailer trailer;
  constexpr auto trailer_bytes = static_cast<off_t>(sizeof trailer);
  if (fstat(descriptor, &status) != 0 || status.st_size < trailer_bytes ||
      pread(descriptor, &trailer, sizeof trailer, status.st_size - trailer_bytes) != trailer_bytes ||
      trailer.magic != file_magic ||
      file_bytes(trailer.about.size) != static_cast<std::uint64_t>(status.st_size)) {
    return nullptr;
  }
  const int own = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  require(own >= 0, "no file descriptor is left", CUDA_ERROR_OPERATING_SYSTEM);
  make_room_above(own);
  std::shared_ptr<physical_memory> memory(new physical_memory);
  memory->about_ = trailer.about;
  memory->map(own);
  return memory;
}

// The owner's descriptor may by now be any other file, so its name is checked before it is opened.
std::shared_ptr<physical_memory> physical_memory::located(const locator& where) {
  const std::string path = fmt::format("/proc/{}/fd/{}", where.process, where.descriptor);
  char target[128] = {};
  if (readlink(path.c_str(), target, sizeof target - 1) < 0 ||
      std::strstr(target, memory_file_name) == nullptr) {
    return nullptr;
  }
  const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  const std::unique_ptr<const int, void (*)(const int*)> closer(&descriptor,
                                                                [](const int* open) { close(*open); });
  auto memory = imported(descriptor);
  return memory && memory->about().token == where.token ? memory : nullptr;
}

physical_memory::locator physical_memory::where() const { return {about_.token, getpid(), descriptor_}; }

physical_memory::~physical_memory() {
  if (mapped_bytes_ != 0) munmap(bytes_, mapped_bytes_);
  if (descriptor_ >= 0) close(descriptor_);
}

int physical_memory::descriptor() const {
  if (descriptor_ < 0) {
    fail_aloud(
        CUDA_ERROR_OPERATING_SYSTEM,
        "cannot share this memory: the limit on open files or file size was too low when it was allocated");
  }
  return descriptor_;
}

std::byte* physical_memory::prepare(std::uint64_t offset, std::uint64_t size, bool overwriting) {
  if (chunk_states_ == nullptr) return bytes_ + offset;
  for (std::uint64_t begin = offset / chunk_bytes * chunk_bytes; begin < offset + size;
       begin += chunk_bytes) {
    const std::atomic_ref<std::uint8_t> state(chunk_states_[begin / chunk_bytes]);
    std::uint8_t seen = state.load(std::memory_order_acquire);
    if (seen == untouched && state.compare_exchange_strong(seen, being_poisoned)) {
      const std::uint64_t end = std::min(begin + chunk_bytes, data_bytes(about_.size));
      if (!overwriting || begin < offset || end > offset + size)
        fill_with_poison(bytes_ + begin, end - begin);
      state.store(usable, std::memory_order_release);
    }
    while (state.load(std::memory_order_acquire) != usable) sched_yield();
  }
  return bytes_ + offset;
}

std::pair<std::uint64_t, std::uint64_t> physical_memory::prepare_around(std::uint64_t offset) {
  if (chunk_states_ == nullptr) return {0, data_bytes(about_.size)};
  prepare(offset, 1, false);
  const auto is_usable = [&](std::uint64_t chunk) {
    return std::atomic_ref(chunk_states_[chunk]).load(std::memory_order_acquire) == usable;
  };
  std::uint64_t first = offset / chunk_bytes;
  std::uint64_t end = first + 1;
  while (first % chunks_per_region != 0 && is_usable(first - 1)) --first;
  while (end % chunks_per_region != 0 && end < chunk_count(about_.size) && is_usable(end)) ++end;
  return {first * chunk_bytes, end * chunk_bytes};
}

}  // namespace medusa::emulator
