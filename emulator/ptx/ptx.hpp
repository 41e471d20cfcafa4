// The PTX interpreter, as the emulated driver sees it. It knows nothing of contexts or streams.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace medusa::emulator::ptx {

enum class fault_kind {
  invalid_ptx,              // does not parse
  unsupported_instruction,  // valid PTX, perhaps, but not implemented; the message names it
  illegal_address,
  misaligned_address,
  assertion,
  trap,
  cancelled,
};

class fault : public std::runtime_error {
 public:
  fault(fault_kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  [[nodiscard]] fault_kind kind() const { return kind_; }

 private:
  fault_kind kind_;
};

// Device addresses [begin, end) whose bytes are contiguous in the host's memory.
struct region {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::byte* host = nullptr;
  bool writable = false;
};

// What a kernel may touch. Called from several threads. A region stays valid for the whole launch.
class global_memory {
 public:
  virtual ~global_memory() = default;
  [[nodiscard]] virtual std::optional<region> find(std::uint64_t address) const = 0;

  // For a multicast address, returns where `size` bytes of each device's copy lie in the host's memory.
  // For any other, or if the access is not allowed, it returns nothing.
  [[nodiscard]] virtual std::vector<std::byte*> find_copies(std::uint64_t address, unsigned size,
                                                            bool writes) const = 0;
  // Whether an ordinary store to a multicast address reaches every copy. PTX leaves that undefined.
  [[nodiscard]] virtual bool multicasts_plain_stores() const = 0;
};

struct parameter {
  std::size_t offset = 0;
  std::size_t size = 0;
};

// A size that depends on a kernel's body, which is read when the size is first used. It is 0 for a
// body that cannot be read: that kernel's launch fails and says why.
class deferred_size {
 public:
  deferred_size() = default;
  explicit deferred_size(std::function<std::size_t()> measure) : measure_(std::move(measure)) {}
  operator std::size_t() const { return measure_(); }  // NOLINT(google-explicit-constructor)

 private:
  std::function<std::size_t()> measure_;
};

struct kernel_info {
  std::string name;
  std::vector<parameter> parameters;
  std::size_t parameter_bytes = 0;
  deferred_size static_shared_bytes;
  deferred_size local_bytes;
  unsigned max_threads = 1024;
  std::array<unsigned, 3> required_block{};    // .reqntid, or zeros
  std::array<unsigned, 3> required_cluster{};  // .reqnctapercluster, or zeros
};

// A `.global` or `.const` variable. The driver places both kinds in global memory.
struct variable_info {
  std::string name;
  std::size_t size = 0;
  std::size_t alignment = 1;
  bool constant = false;
  bool managed = false;
};

struct launch {
  std::size_t kernel = 0;  // index into module::kernels()
  std::array<unsigned, 3> grid{1, 1, 1};
  std::array<unsigned, 3> block{1, 1, 1};
  std::array<unsigned, 3> cluster{1, 1, 1};
  std::size_t dynamic_shared_bytes = 0;
  std::span<const std::byte> parameters;
  std::span<const std::uint64_t> variable_addresses;  // one for each of module::variables()
  const global_memory* memory = nullptr;
  const std::atomic<bool>* cancel = nullptr;  // ends a kernel that spins, when its context goes
  // If given, a kernel whose result can depend on the order of its atomics runs its blocks, warps and
  // lanes in an order that this number chooses.
  std::optional<std::uint64_t> order_seed;
  std::uint64_t grid_workspace = 0;  // the address of one, which only a cooperative launch has
};

// One module can serve several contexts and launches at once.
class module {
 public:
  // Reads the declarations. A kernel's body is compiled at its first launch, so an instruction
  // that is not implemented fails only the kernels that hold it. Several texts may follow each
  // other, each with its header and its own names. Throws fault.
  [[nodiscard]] static std::shared_ptr<const module> parse(std::string text);

  virtual ~module() = default;
  [[nodiscard]] virtual unsigned target() const = 0;  // 80 for sm_80
  [[nodiscard]] virtual const std::vector<kernel_info>& kernels() const = 0;
  [[nodiscard]] virtual const std::vector<variable_info>& variables() const = 0;

  // A variable's first contents, which may hold the addresses of others.
  [[nodiscard]] virtual std::vector<std::byte> initial_value(
      std::size_t variable, std::span<const std::uint64_t> variable_addresses) const = 0;

  // Runs the whole grid, on this thread and a shared pool. Launches from different threads make
  // progress independently, so one may wait for another. Throws fault.
  virtual void run(const launch& work) const = 0;
};

}  // namespace medusa::emulator::ptx
