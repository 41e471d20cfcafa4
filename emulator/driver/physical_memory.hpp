// The bytes behind device addresses, and the account of each device's memory.
#pragma once

#include <cuda.h>
#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

namespace medusa::emulator {

constexpr std::uint64_t granularity = 2 << 20;

// What fresh memory holds, unless MEDUSA_EMULATOR_UNTIDY makes that random. It is a NaN as fp32, fp16 and
// bf16.
constexpr std::uint32_t poison = 0xffdeffad;

[[nodiscard]] constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

class memory_charge {
 public:
  memory_charge() = default;
  memory_charge(CUdevice device, std::uint64_t bytes);  // fails if the device has less free
  ~memory_charge();
  memory_charge(memory_charge&& other) noexcept { *this = std::move(other); }
  memory_charge& operator=(memory_charge&& other) noexcept;

  [[nodiscard]] static std::uint64_t used(CUdevice device);

 private:
  CUdevice device_ = 0;
  std::uint64_t bytes_ = 0;
};

// Device memory is poisoned a chunk at a time, when it is first used, so that a large allocation
// costs nothing until then. What has been poisoned is recorded in the mapping itself, after the
// bytes, and so processes that share the memory share the record.
class physical_memory {
 public:
  // What another process learns from the descriptor.
  struct description {
    std::uint64_t size = 0;
    std::uint64_t token = 0;  // random, and so different for each allocation
    int machine_device = 0;
    bool virtual_memory = false;  // from cuMemCreate, with these properties
    CUmemAllocationProp properties{};
    std::uint64_t multicast_size = 0;  // not 0 for a multicast object, whose bytes list its devices
  };

  // How another process finds shareable memory, for as long as its owner holds it.
  struct locator {
    std::uint64_t token = 0;
    pid_t process = 0;
    int descriptor = -1;
  };

  [[nodiscard]] static std::shared_ptr<physical_memory> on_device(
      CUdevice device, std::uint64_t size, bool shareable, const CUmemAllocationProp* properties = nullptr);
  // A forked child sees the same `shared` pages. If `at` is given, the caller owns and unmaps those
  // addresses.
  [[nodiscard]] static std::shared_ptr<physical_memory> on_host(std::uint64_t size, bool shared,
                                                                void* at = nullptr);
  [[nodiscard]] static std::shared_ptr<physical_memory> for_multicast(std::uint64_t size,
                                                                      std::uint64_t state_bytes,
                                                                      CUmemAllocationHandleType exportable);
  [[nodiscard]] static std::shared_ptr<physical_memory> borrowed(void* bytes, std::uint64_t size);
  // Null if the descriptor is not one of descriptor()'s.
  [[nodiscard]] static std::shared_ptr<physical_memory> imported(int descriptor);
  // Null if the owner has freed the memory or ended.
  [[nodiscard]] static std::shared_ptr<physical_memory> located(const locator& where);

  ~physical_memory();
  physical_memory(const physical_memory&) = delete;
  physical_memory& operator=(const physical_memory&) = delete;

  [[nodiscard]] const description& about() const { return about_; }
  [[nodiscard]] int descriptor() const;
  [[nodiscard]] locator where() const;  // its descriptor is -1 if the memory cannot be shared
  [[nodiscard]] std::byte* bytes() const { return bytes_; }

  // Makes a range fit to use. A caller that overwrites all of it saves the poisoning.
  std::byte* prepare(std::uint64_t offset, std::uint64_t size, bool overwriting);

  // A range of offsets around this one that is fit to use.
  [[nodiscard]] std::pair<std::uint64_t, std::uint64_t> prepare_around(std::uint64_t offset);

 private:
  physical_memory() = default;
  void map(int descriptor);
  void map_shareable();

  description about_;
  memory_charge charge_;
  std::byte* bytes_ = nullptr;
  std::uint64_t mapped_bytes_ = 0;
  std::uint8_t* chunk_states_ = nullptr;
  int descriptor_ = -1;
};

// How the descriptors appear in /proc/PID/fd.
constexpr const char* memory_file_name = "medusa-emulator-memory";

}  // namespace medusa::emulator
