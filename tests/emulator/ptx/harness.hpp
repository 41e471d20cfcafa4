// Stands in for the driver: holds a module and the memory that its kernels may touch.
#pragma once

#include <algorithm>
#include <cstring>

#include "emulator/ptx/ptx.hpp"

namespace medusa::testing {

namespace ptx = emulator::ptx;

struct shape {
  std::array<unsigned, 3> grid{1, 1, 1};
  std::array<unsigned, 3> block{1, 1, 1};
  std::size_t dynamic_shared_bytes = 0;
  std::array<unsigned, 3> cluster{1, 1, 1};
  bool is_cooperative = false;
};

constexpr shape line(unsigned blocks, unsigned threads) { return {{blocks, 1, 1}, {threads, 1, 1}}; }

// A device address equals its host address. The child of a fork shares the memory.
class machine final : public ptx::global_memory {
 public:
  explicit machine(std::string text);
  explicit machine(const unsigned char* image) : machine(std::string(reinterpret_cast<const char*>(image))) {}
  ~machine() override;
  machine(const machine&) = delete;
  machine& operator=(const machine&) = delete;

  [[nodiscard]] std::optional<ptx::region> find(std::uint64_t address) const override;
  [[nodiscard]] std::vector<std::byte*> find_copies(std::uint64_t address, unsigned size,
                                                    bool writes) const override;
  [[nodiscard]] bool multicasts_plain_stores() const override { return has_plain_multicast; }
  [[nodiscard]] const ptx::module& module() const { return *module_; }
  [[nodiscard]] const ptx::kernel_info& kernel(std::string_view name) const;
  [[nodiscard]] void* variable(std::string_view name) const;

  // Filled with zeros.
  template <class T>
  std::span<T> allocate(std::size_t count) {
    return {static_cast<T*>(allocate_bytes(count * sizeof(T), true)), count};
  }

  template <class T>
  std::span<T> upload(const std::vector<T>& values) {
    const std::span<T> copy = allocate<T>(values.size());
    std::ranges::copy(values, copy.begin());
    return copy;
  }

  template <class... Arguments>
  void run(std::string_view name, const shape& size, const Arguments&... arguments) const {
    launch(name, size, {std::as_bytes(std::span(&arguments, 1))...});
  }

  // `multicast_address` stands for the start of each of `copies`.
  static constexpr std::uint64_t multicast_address = 0x1000;
  std::vector<std::span<std::byte>> copies;
  bool has_plain_multicast = false;
  std::atomic<bool> cancel = false;

 private:
  void* allocate_bytes(std::size_t size, bool writable);
  void launch(std::string_view name, const shape& size,
              const std::vector<std::span<const std::byte>>& arguments) const;

  std::shared_ptr<const ptx::module> module_;
  std::vector<ptx::region> regions_;
  std::vector<std::uint64_t> variables_;
};

// A module with the kernel `k(data)`, whose argument is in %data. It declares the registers
// %p0 to %p7, and likewise %h, %r and %d, of 16, 32 and 64 bits.
[[nodiscard]] std::string kernel_text(std::string_view body, std::string_view declarations = {});

template <class Action>
[[nodiscard]] ptx::fault fault_of(Action action) {
  try {
    action();
  } catch (const ptx::fault& raised) {
    return raised;
  }
  throw std::logic_error("there was no fault");
}

// Sets an environment variable while it lives.
class setting {
 public:
  setting(const char* name, const char* value);
  ~setting();
  setting(const setting&) = delete;
  setting& operator=(const setting&) = delete;

 private:
  const char* name_;
  std::optional<std::string> before_;
};

}  // namespace medusa::testing
