#include "tests/emulator/ptx/harness.hpp"

#include <sys/mman.h>

#include <cstdlib>

#include "emulator/ptx/grid_workspace.hpp"

namespace medusa::testing {

machine::machine(std::string text) : module_(ptx::module::parse(std::move(text))) {
  for (const ptx::variable_info& declared : module_->variables()) {
    variables_.push_back(reinterpret_cast<std::uint64_t>(allocate_bytes(declared.size, !declared.constant)));
  }
  for (std::size_t i = 0; i < variables_.size(); ++i) {
    std::ranges::copy(module_->initial_value(i, variables_), regions_[i].host);
  }
}

machine::~machine() {
  for (const ptx::region& mapped : regions_) munmap(mapped.host, mapped.end - mapped.begin + 1);
}

// The spare byte keeps one allocation's end apart from the next one's start.
void* machine::allocate_bytes(std::size_t size, bool writable) {
  void* const host = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (host == MAP_FAILED) throw std::bad_alloc();
  const auto begin = reinterpret_cast<std::uint64_t>(host);
  regions_.push_back({begin, begin + size, static_cast<std::byte*>(host), writable});
  return host;
}

std::optional<ptx::region> machine::find(std::uint64_t address) const {
  for (const ptx::region& mapped : regions_) {
    if (address >= mapped.begin && address < mapped.end) return mapped;
  }
  return std::nullopt;
}

std::vector<std::byte*> machine::find_copies(std::uint64_t address, unsigned size, bool /*writes*/) const {
  std::vector<std::byte*> found;
  for (const std::span<std::byte> copy : copies) {
    if (address >= multicast_address && address - multicast_address + size <= copy.size())
      found.push_back(&copy[address - multicast_address]);
  }
  return found;
}

const ptx::kernel_info& machine::kernel(std::string_view name) const {
  for (const ptx::kernel_info& candidate : module_->kernels()) {
    if (candidate.name == name) return candidate;
  }
  throw std::out_of_range("no kernel is called " + std::string(name));
}

void* machine::variable(std::string_view name) const {
  for (std::size_t i = 0; i < variables_.size(); ++i) {
    if (module_->variables()[i].name == name) return regions_[i].host;
  }
  throw std::out_of_range("no variable is called " + std::string(name));
}

void machine::launch(std::string_view name, const shape& size,
                     const std::vector<std::span<const std::byte>>& arguments) const {
  const ptx::kernel_info& info = kernel(name);
  if (arguments.size() != info.parameters.size()) throw std::logic_error("wrong number of arguments");
  std::vector<std::byte> parameters(info.parameter_bytes);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].size() != info.parameters[i].size)
      throw std::logic_error("an argument has the wrong size");
    std::memcpy(&parameters[info.parameters[i].offset], arguments[i].data(), arguments[i].size());
  }
  ptx::launch work{.kernel = static_cast<std::size_t>(&info - module_->kernels().data()),
                   .grid = size.grid,
                   .block = size.block,
                   .cluster = size.cluster,
                   .dynamic_shared_bytes = size.dynamic_shared_bytes,
                   .parameters = parameters,
                   .variable_addresses = variables_,
                   .memory = this,
                   .cancel = &cancel};
  ptx::grid_workspace workspace;
  if (size.is_cooperative) workspace.attach_to(work);
  module_->run(work);
}

std::string kernel_text(std::string_view body, std::string_view declarations) {
  return std::string(".version 9.0\n.target sm_90\n.address_size 64\n")
      .append(declarations)
      .append(
          "\n.visible .entry k(.param .u64 data) {\n"
          ".reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<8>; .reg .b64 %d<8>, %data;\n"
          "ld.param.u64 %data, [data];\n")
      .append(body)
      .append("\nret;\n}\n");
}

setting::setting(const char* name, const char* value) : name_(name) {
  if (const char* const before = std::getenv(name)) before_ = before;
  setenv(name, value, 1);
}

setting::~setting() {
  if (before_) {
    setenv(name_, before_->c_str(), 1);
  } else {
    unsetenv(name_);
  }
}

}  // namespace medusa::testing
