// The decoder's operands: registers, literals, special registers and the addresses of variables.
#include <fmt/core.h>

#include "emulator/ptx/decoder.hpp"
#include "emulator/ptx/operations.hpp"

namespace medusa::emulator::ptx {
namespace {

using source = preset::source;

struct special {
  std::string_view name;
  source from;
  u64 index = 0;
  u64 addend = 0;
};

constexpr std::array specials_with_axes{
    special{"%tid", source::thread_index},
    special{"%ntid", source::block_size},
    special{"%ctaid", source::block_index},
    special{"%nctaid", source::grid_size},
    special{"%clusterid", source::cluster_index},
    special{"%nclusterid", source::cluster_count},
    special{"%cluster_ctaid", source::index_in_cluster},
    special{"%cluster_nctaid", source::cluster_size},
};

constexpr std::array specials{
    special{"%laneid", source::lane},
    special{"%warpid", source::warp_index},
    special{"%nwarpid", source::literal, 0, 64},
    special{"%smid", source::literal, 0, 0},
    special{"%nsmid", source::literal, 0, 1},
    special{"%lanemask_lt", source::lane_mask, 1},
    special{"%lanemask_eq", source::lane_mask, 2},
    special{"%lanemask_le", source::lane_mask, 3},
    special{"%lanemask_gt", source::lane_mask, 4},
    special{"%lanemask_ge", source::lane_mask, 6},
    special{"%cluster_ctarank", source::rank_in_cluster},
    special{"%cluster_nctarank", source::cluster_blocks},
    special{"%dynamic_smem_size", source::dynamic_shared_bytes},
    special{"%envreg1", source::grid_workspace, 32},
    special{"%envreg2", source::grid_workspace, 0},
};

}  // namespace

const operand& decoder::at(std::size_t index) {
  if (index >= step_->operands.size()) invalid("too few operands");
  operands_read_ = std::max(operands_read_, index + 1);
  return step_->operands[index];
}

std::span<const operand> decoder::elements_at(std::size_t index, unsigned count) {
  const operand& written = at(index);
  const auto elements =
      written.shape == operand::form::vector ? std::span(written.items) : std::span(&written, 1);
  if (elements.size() != count) invalid("the vector has the wrong number of elements");
  return elements;
}

const declaration* decoder::find(std::string_view name) const {
  const declaration* found = source_.find(*frame_->body, step_->scope, name);
  if (found != nullptr && !found->unsupported.empty()) {
    unsupported(fmt::format("of {}, which is declared with {}", name, found->unsupported));
  }
  return found;
}

bool decoder::is_predicate(const operand& written) const {
  const declaration* declared = find(written.name);
  return declared != nullptr && declared->element == type::pred;
}

value decoder::new_register(type t, bool is_temporary) {
  registers_.push_back({storage_of(t), is_temporary});
  return {static_cast<u32>(registers_.size() - 1), storage_of(t), t};
}

value decoder::temporary(type t) { return new_register(t, true); }

value decoder::preset_register(source from, u64 index, u64 addend, type t) {
  const auto [found, added] = presets_.try_emplace({from, index, addend, storage_of(t)}, registers_.size());
  if (added) out_.presets.push_back({from, index, addend, new_register(t, false)});
  return {found->second, storage_of(t), t};
}

value decoder::literal(u64 bits, type t) { return preset_register(source::literal, 0, bits, t); }

value decoder::named_register(const declaration& declared, std::string_view name, type t, fit width) {
  const unsigned bits = bits_of(declared.element);
  if (width == fit::exact ? bits != bits_of(t) : bits < bits_of(t)) {
    invalid(fmt::format("{} is .{}, where .{} is needed", name, name_of(declared.element), name_of(t)));
  }
  const auto [found, added] = frame_->registers.try_emplace({&declared, name}, registers_.size());
  if (added) new_register(declared.element, false);
  return {found->second, storage_of(declared.element), t};
}

value decoder::special_register(std::string_view name, type t) {
  if (t == type::pred) {
    if (name == "%is_explicit_cluster") unsupported(fmt::format("of {}", name));
    invalid(fmt::format("{} is not declared", name));
  }
  for (const special& known : specials) {
    if (known.name == name) return preset_register(known.from, known.index, known.addend, t);
  }
  for (const special& known : specials_with_axes) {
    const bool on_axis =
        name.size() == known.name.size() + 2 && listed(".x .y .z", name.substr(known.name.size()));
    if (on_axis && name.starts_with(known.name)) return preset_register(known.from, name.back() - 'x', 0, t);
  }
  if (listed("%clock %clock64 %clock_hi %globaltimer %globaltimer_lo %globaltimer_hi", name)) {
    const value now = temporary(t);
    emit(run_clock, {now}, {}).offset = name.ends_with("_hi") ? 32 : 0;
    return now;
  }
  for (const char* prefix :
       {"%envreg", "%pm", "%gridid", "%total_smem", "%aggr_smem", "%reserved_smem", "%current_graph"}) {
    if (name.starts_with(prefix)) unsupported(fmt::format("of {}", name));
  }
  if (source_.functions_by_name.contains(name))
    unsupported(fmt::format("of the address of function {}", name));
  invalid(fmt::format("{} is not declared", name));
}

u64 decoder::local_offset(const declaration& variable) { return frame_->locals.at(&variable); }

value decoder::address_of(const declaration& variable, u64 addend, type t) {
  if (bits_of(t) < 32 || is_float(t))
    invalid(fmt::format("the address of {} is not a .{}", variable.name, name_of(t)));
  if (variable.where == space::global || variable.where == space::constant) {
    if (variable.external) invalid(fmt::format("{} is defined in another module", variable.name));
    if (bits_of(t) != 64) unsupported("with a 32-bit address of a global or constant variable");
    return preset_register(source::variable, variable.variable, addend, t);
  }
  if (variable.where == space::shared && variable.external)
    return literal(layout_.dynamic_shared_offset + addend, t);
  if (frame_->locals.contains(&variable)) return literal(local_offset(variable) + addend, t);
  const auto placed = layout_.offsets.find(&variable);
  if (placed == layout_.offsets.end()) invalid(fmt::format("{} cannot be used here", variable.name));
  return literal(placed->second + addend, t);
}

// The index counts elements of the array's type, not bytes.
operand decoder::without_index(const operand& element, operand::form shape) {
  const declaration* array = find(element.name);
  if (array == nullptr || array->where == space::reg)
    invalid(fmt::format("{} is not an array", element.name));
  const operand& index = element.items.front();
  if (index.shape != operand::form::integer) unsupported("with an array index that is not a constant");
  return {.shape = shape, .name = element.name, .bits = index.bits * array->stride};
}

value decoder::input(const operand& written, type t, fit width) {
  if (written.shape == operand::form::element)
    return input(without_index(written, operand::form::name), t, width);
  if (written.shape != operand::form::name) {
    const std::optional<u64> bits = literal_bits(written, t);
    if (!bits) invalid(fmt::format("an operand is not a .{}", name_of(t)));
    return literal(*bits, t);
  }
  if (written.negated && t != type::pred) invalid("'!' needs a predicate");
  const declaration* declared = find(written.name);
  if (declared != nullptr && declared->where != space::reg) return address_of(*declared, written.bits, t);
  if (written.bits != 0) unsupported("with an offset on a register");
  if (declared == nullptr) return special_register(written.name, t);
  const value named = named_register(*declared, written.name, t, width);
  if (!written.negated) return named;
  const value inverse = temporary(type::pred);
  compute("not.pred", [](const modifiers&, const u64* x) { return ~x[0]; }, inverse, {named});
  return inverse;
}

value decoder::output(const operand& written, type t, fit width) {
  if (written.shape != operand::form::name || written.negated || written.bits != 0) {
    invalid("the result needs a register");
  }
  if (written.name == "_") return temporary(t);
  const declaration* declared = find(written.name);
  if (declared == nullptr || declared->where != space::reg) {
    invalid(fmt::format("{} is not a declared register", written.name));
  }
  return named_register(*declared, written.name, t, width);
}

decoder::address decoder::address_at(std::size_t index, space& where) {
  const operand written = at(index).shape == operand::form::element
                              ? without_index(at(index), operand::form::address)
                              : at(index);
  if (written.shape != operand::form::address) invalid("expected an address in brackets");
  if (written.name.empty()) return {literal(0, type::u64), written.bits};
  const declaration* declared = find(written.name);
  if (declared == nullptr) invalid(fmt::format("{} is not declared", written.name));
  if (declared->where == space::reg) {
    // The address of a function's parameter is a local one.
    if (where == space::param && frame_->caller != nullptr) where = space::local;
    const type t = bits_of(declared->element) == 32 ? type::u32 : type::u64;
    return {named_register(*declared, written.name, t, fit::exact), written.bits};
  }
  if (where != space::generic && where != declared->where) {
    invalid(fmt::format("{} is in another state space", written.name));
  }
  where = frame_->locals.contains(declared) ? space::local : declared->where;
  return {address_of(*declared, 0, type::u64), written.bits};
}

}  // namespace medusa::emulator::ptx
