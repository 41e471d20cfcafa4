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

// A text up to this size is read whole, so that a mistake in it fails the load, as on a GPU. A longer
// one is a compiler's work, and a program runs few of its kernels.
constexpr std::size_t largest_checked_text = 64 << 10;

u64 place(const declaration& variable, u64& end) {
  const u64 offset = round_up(end, variable.alignment);
  end = offset + variable.size;
  return offset;
}

// The variables that a kernel and its callees name, in the order of the text. Reads their bodies.
std::vector<const declaration*> variables_used(syntax& source, function& entry) {
  std::vector<const declaration*> used;
  std::set<const void*> seen{&entry};
  std::vector<function*> pending{&entry};
  while (!pending.empty()) {
    function& current = *pending.back();
    pending.pop_back();
    read_body(source, current);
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

kernel_info describe(const function& entry) {
  kernel_info info = entry.limits;
  info.name = entry.name;
  for (const declaration* declared : entry.parameters) {
    info.parameters.push_back({place(*declared, info.parameter_bytes), declared->size});
    if (info.parameter_bytes > largest_parameter_block) {
      throw_invalid(declared->line,
                    fmt::format("the parameters of {} exceed {} bytes", entry.name, largest_parameter_block));
    }
  }
  return info;
}

kernel_layout lay_out(syntax& source, function& entry) {
  kernel_layout layout{&entry};
  u64 parameter_bytes = 0;
  for (const declaration* declared : entry.parameters)
    layout.offsets[declared] = place(*declared, parameter_bytes);
  u64 dynamic_alignment = 1;
  for (const declaration* used : variables_used(source, entry)) {
    if (used->where == space::local) place(*used, layout.local_bytes);
    if (used->where != space::shared) continue;
    if (used->external) {
      dynamic_alignment = std::max({dynamic_alignment, used->alignment, u64{16}});
    } else {
      layout.offsets[used] = place(*used, layout.static_shared_bytes);
    }
  }
  layout.dynamic_shared_offset = round_up(layout.static_shared_bytes, dynamic_alignment);
  return layout;
}

void check_initial(const syntax& source, const declaration& variable, std::string_view name) {
  const auto found = source.names.find(name);
  const bool known = found == source.names.end()
                         ? source.functions_by_name.contains(name)
                         : std::ranges::find(source.variables, found->second) != source.variables.end();
  if (!known) throw_invalid(variable.line, fmt::format("{} is not a global variable of this module", name));
}

class parsed_module final : public module {
 public:
  explicit parsed_module(std::string text) : text_(std::move(text)), units_(parse_syntax(text_)) {
    for (syntax& unit : units_) {
      target_ = std::max(target_, unit.target);
      for (const declaration* variable : unit.variables) add_variable(unit, *variable);
      for (function& candidate : unit.functions) {
        if (text_.size() <= largest_checked_text) read_body(unit, candidate);
        if (candidate.entry && candidate.defined) add_kernel(unit, candidate);
      }
    }
  }

  unsigned target() const override { return target_; }
  const std::vector<kernel_info>& kernels() const override { return kernels_; }
  const std::vector<variable_info>& variables() const override { return variables_; }

  std::vector<std::byte> initial_value(std::size_t index, std::span<const u64> addresses) const override {
    check_addresses(addresses);
    const auto [source, variable] = declarations_.at(index);
    std::vector<std::byte> bytes = variable->initial_bytes;
    bytes.resize(variable->size);
    for (const initial_address& element : variable->initial_addresses) {
      u64 bits = ~u64{0};  // stands for a function's address: a kernel that calls through one is refused
      if (const auto found = source->names.find(element.name); found != source->names.end()) {
        bits = addresses[found->second->variable] + element.addend;
      }
      if (element.byte_mask != 0) bits = (bits & element.byte_mask) >> std::countr_zero(element.byte_mask);
      std::memcpy(&bytes[element.position], &bits, bytes_of(variable->element));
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
  struct kernel_state {
    syntax* source = nullptr;
    function* entry = nullptr;
    std::optional<kernel_layout> layout;
    std::unique_ptr<const program> code;

    const kernel_layout& laid_out() {
      if (!layout) layout = lay_out(*source, *entry);
      return *layout;
    }
  };

  void add_variable(const syntax& unit, const declaration& variable) {
    for (const initial_address& element : variable.initial_addresses)
      check_initial(unit, variable, element.name);
    variables_.push_back({std::string(variable.name), variable.size, variable.alignment,
                          variable.where == space::constant, variable.managed});
    declarations_.emplace_back(&unit, &variable);
  }

  void add_kernel(syntax& unit, function& entry) {
    const std::size_t index = kernels_.size();
    kernel_info& info = kernels_.emplace_back(describe(entry));
    info.static_shared_bytes =
        deferred_size([this, index] { return measure(index, &kernel_layout::static_shared_bytes); });
    info.local_bytes = deferred_size([this, index] { return measure(index, &kernel_layout::local_bytes); });
    states_.push_back({&unit, &entry});
  }

  u64 measure(std::size_t kernel, u64 kernel_layout::* size) const {
    const std::scoped_lock lock(mutex_);
    try {
      return states_[kernel].laid_out().*size;
    } catch (const fault&) {
      return 0;
    }
  }

  void check_addresses(std::span<const u64> addresses) const {
    if (addresses.size() == variables_.size()) return;
    throw std::invalid_argument(fmt::format("the module has {} variables, and got {} addresses",
                                            variables_.size(), addresses.size()));
  }

  const program& compiled(std::size_t kernel) const {
    const std::scoped_lock lock(mutex_);
    kernel_state& state = states_[kernel];
    if (!state.code) state.code = std::make_unique<program>(compile(*state.source, state.laid_out()));
    return *state.code;
  }

  std::string text_;
  std::deque<syntax> units_;
  unsigned target_ = 0;
  std::vector<variable_info> variables_;
  std::vector<std::pair<const syntax*, const declaration*>> declarations_;
  std::vector<kernel_info> kernels_;
  mutable std::mutex mutex_;  // guards the states, and the bodies of functions
  mutable std::vector<kernel_state> states_;
};

}  // namespace

std::shared_ptr<const module> module::parse(std::string text) {
  return std::make_shared<parsed_module>(std::move(text));
}

}  // namespace medusa::emulator::ptx
