// Digests of blocks of memory. The host and a kernel compute the same function, so large amounts of device
// memory never pass through the host.
#pragma once

#include <map>
#include <string>

#include "runtime/driver/devices.hpp"

namespace medusa {

// A range of memory, and how to read it.
struct memory_part {
  range addresses;
  std::uint32_t device = 0;  // a GPU that may read it
  bool is_device_memory = false;
  std::uint64_t mapped_until = 0;  // if not 0, what follows the part can be read too, up to this address

  [[nodiscard]] memory_part narrowed_to(range inner) const {
    return {inner, device, is_device_memory, mapped_until};
  }
};

// Returns a digest for each block of `bytes`, as block_of cuts them. No digest equals no_digest.
[[nodiscard]] std::vector<std::uint64_t> block_digests(std::string_view bytes);

// Reads memory that no work is changing. A reader caches bytes, so use a new one after anything has run on
// the GPU.
class memory_reader {
 public:
  // `expected_bytes` is about how much will be read. The digest kernel is loaded only for large amounts.
  explicit memory_reader(device_table& devices, std::uint64_t expected_bytes = 0);
  ~memory_reader();
  memory_reader(const memory_reader&) = delete;
  memory_reader& operator=(const memory_reader&) = delete;

  // Every copy waits for the GPU, however small it is. So reading a small part also caches what follows it.
  [[nodiscard]] std::string read(const memory_part& part);
  // The same as block_digests(read(part)), in a bounded amount of host memory.
  [[nodiscard]] std::vector<std::uint64_t> digests(const memory_part& part);

 private:
  struct digest_kernel {
    CUmodule module = nullptr;  // null if the driver would not load it, as when the GPU is full
    CUfunction function = nullptr;
    CUdeviceptr sums = 0;
  };

  [[nodiscard]] const digest_kernel& kernel_on(std::uint32_t device);
  [[nodiscard]] std::vector<std::uint64_t> sums_on_device(const memory_part& part);

  device_table& devices_;
  bool uses_kernel_;
  std::map<std::uint32_t, digest_kernel> kernels_;
  std::uint64_t fetched_from_ = 0;
  std::string fetched_;
};

}  // namespace medusa
