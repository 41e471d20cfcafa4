#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>
#include <set>

#include "emulator/ptx/program.hpp"

namespace medusa::emulator::ptx {
namespace {

constexpr u64 largest_parameter_block = 32764;

u64 place(const declaration& variable, u64& end) {
  const u64 offset = round_up(end, variable.alignment);
  end = offset + variable.size;
  return offset;
}

// The variables that a kernel and its callees name, in the order of the text.
std::vector<const declaration*> variables_used(const syntax& source, const function& entry) {
  std::vector<const declaration*> used;
  std::set<const void*> seen{&entry};
  std::vector<const function*> pending{&entry};
  while (!pending.empty()) {
    const function& current = *pending.back();
    pending.pop_back();
    for (const statement& step : current.body) {
      for (const operand& named : step.operands) {
        if (named.name.empty()) continue;
        if (const declaration* found = source.find(current, step.scope, named.name)) {
          if (found->where != space::reg && seen.insert(found).second) used.push_back(found);
        } else if (const auto callee = source.functions_by_name.find(named.name);
                   callee != source.functions_by_name.end() && seen.insert(callee->second).second) {
          pending.push_back(callee->second);
        }
      }
    }
  }
  std::ranges::sort(used, {}, [](const declaration* d) { return std::pair(d->line, d->name.data()); });
  return used;
}

kernel_info lay_out(const syntax& source, kernel_layout& layout) {
  const function& entry = *layout.entry;
  kernel_info info = entry.limits;
  info.name = entry.name;
  for (const declaration* declared : entry.parameters) {
    layout.offsets[declared] = place(*declared, info.parameter_bytes);
    info.parameters.push_back({layout.offsets[declared], declared->size});
    if (info.parameter_bytes > largest_parameter_block) {
      throw_invalid(declared->line,
                    fmt::format("the parameters of {} exceed {} bytes", entry.name, largest_parameter_block));
    }
  }
  u64 dynamic_alignment = 1;
  for (const declaration* used : variables_used(source, entry)) {
    if (used->where == space::local) place(*used, info.local_bytes);
    if (used->where != space::shared) continue;
    if (used->external) {
      dynamic_alignment = std::max({dynamic_alignment, used->alignment, u64{16}});
    } else {
      layout.offsets[used] = place(*used, info.static_shared_bytes);
    }
  }
  layout.dynamic_shared_offset = round_up(info.static_shared_bytes, dynamic_alignment);
  return info;
}

class parsed_module final : public module {
 public:
  explicit parsed_module(std::string text) : text_(std::move(text)), syntax_(parse_syntax(text_)) {
    for (const declaration* variable : syntax_.variables) {
      variables_.push_back({std::string(variable->name), variable->size, variable->alignment,
                            variable->where == space::constant, variable->managed});
      for (const initial_element& element : variable->initializer) check_initial(*variable, element);
    }
    for (const function& candidate : syntax_.functions) {
      if (!candidate.entry || !candidate.defined) continue;
      kernels_.push_back(lay_out(syntax_, layouts_.emplace_back(kernel_layout{&candidate})));
    }
    programs_.resize(kernels_.size());
  }

  unsigned target() const override { return syntax_.target; }
  const std::vector<kernel_info>& kernels() const override { return kernels_; }
  const std::vector<variable_info>& variables() const override { return variables_; }

  std::vector<std::byte> initial_value(std::size_t index, std::span<const u64> addresses) const override {
    check_addresses(addresses);
    const declaration& variable = *syntax_.variables.at(index);
    std::vector<std::byte> bytes(variable.size);
    std::byte* next = bytes.data();
    for (const initial_element& element : variable.initializer) {
      u64 bits = ~u64{0};  // stands for a function's address: a kernel that calls through one is refused
      if (element.value.shape != operand::form::name) {
        bits = *literal_bits(element.value, variable.element);
      } else if (const auto found = syntax_.names.find(element.value.name); found != syntax_.names.end()) {
        bits = addresses[found->second->variable] + element.value.bits;
      }
      if (element.byte_mask != 0) bits = (bits & element.byte_mask) >> std::countr_zero(element.byte_mask);
      std::memcpy(next, &bits, bytes_of(variable.element));
      next += bytes_of(variable.element);
    }
    return bytes;
  }

  void run(const launch& work) const override {
    const kernel_info& info = kernels_.at(work.kernel);
    check_addresses(work.variable_addresses);
    if (work.parameters.size() < info.parameter_bytes) {
      throw std::invalid_argument(fmt::format("kernel {} takes {} bytes of parameters, and got {}", info.name,
                                              info.parameter_bytes, work.parameters.size()));
    }
    run_grid(compiled(work.kernel), work);
  }

 private:
  void check_initial(const declaration& variable, const initial_element& element) const {
    const std::string_view name = element.value.name;
    if (name.empty()) return;
    const auto found = syntax_.names.find(name);
    const bool known = found == syntax_.names.end()
                           ? syntax_.functions_by_name.contains(name)
                           : found->second->where != space::shared && !found->second->external;
    if (!known) throw_invalid(variable.line, fmt::format("{} is not a global variable of this module", name));
  }

  void check_addresses(std::span<const u64> addresses) const {
    if (addresses.size() == variables_.size()) return;
    throw std::invalid_argument(fmt::format("the module has {} variables, and got {} addresses",
                                            variables_.size(), addresses.size()));
  }

  const program& compiled(std::size_t kernel) const {
    const std::scoped_lock lock(mutex_);
    if (!programs_[kernel]) programs_[kernel] = std::make_unique<program>(compile(syntax_, layouts_[kernel]));
    return *programs_[kernel];
  }

  std::string text_;
  syntax syntax_;
  std::vector<variable_info> variables_;
  std::vector<kernel_info> kernels_;
  std::vector<kernel_layout> layouts_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<const program>> programs_;
};

}  // namespace

std::shared_ptr<const module> module::parse(std::string text) {
  return std::make_shared<parsed_module>(std::move(text));
}

}  // namespace medusa::emulator::ptx
