// The GPUs that the process uses. Safe on several threads.
//
// An `ordinal` is CUDA's number for a GPU. A `device` is Medusa's, which counts GPUs in the order of their
// first use, so that an archive does not depend on which GPUs of a machine a replica gets.
#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/driver/driver.hpp"
#include "serialization/records.hpp"

namespace medusa {

struct gpu {
  CUdevice ordinal = 0;
  std::string model;
  bool has_virtual_memory = false;
  bool maps_host_pointers = false;  // registered host memory has the same address on the device
  std::uint64_t granule = 0;        // the unit in which device memory is mapped, usually 2 MiB
  CUmemAllocationProp allocation{};
};

[[nodiscard]] gpu examine_gpu(CUdevice ordinal);
[[nodiscard]] std::string driver_description();

// Medusa works in one context on each GPU: the first that it sees. It leaves other contexts to the driver.
class device_table {
 public:
  // These two return the context's device, and add it to the table if it is new. They return nothing for a
  // null context, or for a second context on a GPU.
  [[nodiscard]] std::optional<std::uint32_t> of_context(CUcontext context);
  [[nodiscard]] std::optional<std::uint32_t> current() { return of_context(current_context()); }
  // These two only look a device up, and add none.
  [[nodiscard]] std::optional<std::uint32_t> known_context(CUcontext context) const;
  [[nodiscard]] std::optional<std::uint32_t> known_ordinal(CUdevice ordinal) const;

  [[nodiscard]] std::uint32_t count() const;
  [[nodiscard]] const gpu& at(std::uint32_t device) const;
  [[nodiscard]] bool has_context(std::uint32_t device) const;
  [[nodiscard]] CUcontext context(std::uint32_t device) const;
  [[nodiscard]] CUcontext context_or_null(std::uint32_t device) const;
  [[nodiscard]] std::vector<device_record> describe() const;

  // Medusa's own stream on that GPU, which does not wait for the program's streams.
  [[nodiscard]] CUstream stream(std::uint32_t device);
  // These three copy on Medusa's own stream, and return when the copy has finished.
  [[nodiscard]] std::string read(std::uint32_t device, range addresses);
  void write(std::uint32_t device, std::uint64_t address, std::string_view bytes);
  void copy(std::uint32_t device, std::uint64_t to, std::uint32_t from_device, range from);

  void forget_context(std::uint32_t device);

 private:
  struct entry {
    gpu hardware;
    CUcontext context = nullptr;
    CUstream stream = nullptr;
  };

  mutable std::recursive_mutex mutex_;
  std::deque<entry> entries_;  // never shrinks, so references stay valid
};

}  // namespace medusa
