// Statements, control flow and calls.
#include "emulator/ptx/decoder.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "emulator/ptx/operations.hpp"

namespace medusa::emulator::ptx {
namespace {

constexpr std::size_t most_labels = 1 << 21;  // one for each statement of each expansion
constexpr std::size_t deepest_call = 64;

}  // namespace

std::string_view next_word(std::string_view& list, char separator) {
  const std::string_view word = list.substr(0, list.find(separator));
  list.remove_prefix(std::min(list.size(), word.size() + 1));
  return word;
}

bool listed(std::string_view list, std::string_view word) {
  while (!list.empty()) {
    if (next_word(list, ' ') == word) return true;
  }
  return false;
}

decoder::decoder(const syntax& source, const kernel_layout& layout) : source_(source), layout_(layout) {
  out_.name = layout.entry->name;
  out_.dynamic_shared_offset = layout.dynamic_shared_offset;
  for (const declaration* declared : layout.entry->parameters) {
    out_.parameter_bytes = layout.offsets.at(declared) + declared->size;
  }
  for (const declaration* variable : source.variables) {
    if (variable->where == space::constant)
      out_.constant_variables.emplace_back(variable->variable, variable->size);
  }
  literal(1, type::pred);
  carry = new_register(type::u32, false);
}

program decoder::finish() && {
  frame entry{layout_.entry};
  expand(entry);
  out_.code.push_back({.control = flow::exit});
  for (instruction& step : out_.code) {
    if (step.control == flow::branch) step.target = labels_[step.target];
  }
  for (std::vector<u32>& table : out_.branch_tables) {
    for (u32& target : table) target = labels_[target];
  }
  allocate_registers(out_, registers_);
  return std::move(out_);
}

void decoder::unsupported(std::string_view detail) const {
  throw fault(fault_kind::unsupported_instruction,
              fmt::format("kernel {}, PTX line {}: the emulator does not implement {}{}{}", out_.name,
                          step_->line, step_->opcode, detail.empty() ? "" : " ", detail));
}

void decoder::invalid(std::string_view what) const {
  throw_invalid(step_->line, fmt::format("{}, in {} of kernel {}", what, step_->opcode, out_.name));
}

bool decoder::has_type(std::string_view list) const {
  return std::ranges::any_of(modifiers_, [&](std::string_view word) { return listed(list, word); });
}

std::optional<u8> decoder::take_any(std::string_view list) {
  for (u8 index = 0; !list.empty(); ++index) {
    const auto found = std::ranges::find(modifiers_, next_word(list, ' '));
    if (found == modifiers_.end()) continue;
    modifiers_.erase(found);
    return index;
  }
  return std::nullopt;
}

u8 decoder::take_one(std::string_view list) {
  const std::optional<u8> index = take_any(list);
  if (!index) unsupported(fmt::format("without one of: {}", list));
  return *index;
}

type decoder::take_type(std::string_view list) {
  const auto found = std::ranges::find_if(modifiers_, [](auto word) { return type_named(word).has_value(); });
  if (found == modifiers_.end() || !listed(list, *found)) unsupported();
  const type taken = *type_named(*found);
  modifiers_.erase(found);
  return taken;
}

instruction& decoder::emit(handler run, const std::vector<value>& outputs, const std::vector<value>& inputs) {
  instruction made{.run = run, .guard = guard_, .guard_flip = guard_flip_, .mode = mode, .line = step_->line};
  made.outputs = static_cast<u8>(outputs.size());
  for (const value& used : outputs) made.operands.at(made.count++) = used;
  for (const value& used : inputs) made.operands.at(made.count++) = used;
  return out_.code.emplace_back(made);
}

void decoder::compute(std::string_view vector_name, scalar_function scalar, value result,
                      const std::vector<value>& inputs) {
  instruction& made = emit(run_scalar, {result}, inputs);
  made.scalar = scalar;
  if (const handler vector = find_vector_operation(vector_name, made, level)) made.run = vector;
}

void decoder::compute_uniform(scalar_function scalar, std::size_t input_count) {
  std::vector<value> inputs;
  for (std::size_t i = 1; i <= input_count; ++i) inputs.push_back(input(i, mode.as));
  compute(scalar, output(0, mode.as), inputs);
}

void decoder::compute_halves(scalar_function scalar, std::size_t input_count) {
  const bool wide = bits_of(mode.as) == 32;
  const type whole = wide ? type::b64 : type::b32;
  std::string name(step_->opcode);
  name.erase(name.rfind("x2"), 2);
  std::vector<value> results;
  for (u8 half = 0; half < 2; ++half) {
    std::vector<value> inputs;
    for (std::size_t i = 1; i <= input_count; ++i) {
      const scalar_function high = [](const modifiers& m, const u64* x) { return x[0] >> bits_of(m.as); };
      const scalar_function low = [](const modifiers&, const u64* x) { return x[0]; };
      compute(fmt::format("unpack.b{}.{}", bits_of(mode.as), half), half == 0 ? low : high,
              inputs.emplace_back(temporary(mode.as)), {input(i, whole)});
    }
    compute(name, scalar, results.emplace_back(temporary(mode.as)), inputs);
  }
  const scalar_function pack = [](const modifiers& m, const u64* x) {
    return (x[0] & low_bits(bits_of(m.as))) | x[1] << bits_of(m.as);
  };
  compute(wide ? "pack.b32" : "pack.b16", pack, output(0, whole), results);
}

void decoder::copy(value to, value from) {
  const bool same_width = bits_of(to.as) <= bits_of(from.as) && to.held == from.held;
  const std::string name = same_width ? "mov" : fmt::format("extend.{}", name_of(from.as));
  compute(name, [](const modifiers&, const u64* x) { return x[0]; }, to, {from});
}

u32 decoder::new_labels(std::size_t count) {
  if (labels_.size() + count > most_labels && step_ != nullptr) unsupported("in a kernel this large");
  labels_.resize(labels_.size() + count);
  return static_cast<u32>(labels_.size() - count);
}

void decoder::place_label(u32 label) {
  if (out_.code.empty() || out_.code.back().control != flow::join)
    out_.code.push_back({.control = flow::join});
  labels_[label] = static_cast<u32>(out_.code.size() - 1);
}

std::size_t decoder::find_label(const operand& written) const {
  const std::vector<scope>& scopes = frame_->body->scopes;
  for (std::size_t current = step_->scope;; current = scopes[current].parent) {
    const auto found = scopes[current].labels.find(written.name);
    if (found != scopes[current].labels.end()) return found->second;
    if (current == 0) invalid(fmt::format("'{}' is not a label", written.name));
  }
}

void decoder::expand(frame& callee) {
  frame* const caller = std::exchange(frame_, &callee);
  const std::vector<statement>& body = callee.body->body;
  callee.first_label = new_labels(body.size() + 1);
  // A frame is laid out whole before its callees' frames, which follow it and overlap each other.
  for (const scope& inner : callee.body->scopes) {
    for (const auto& [name, declared] : inner.names) {
      const bool in_frame = declared->where == space::local || declared->where == space::param;
      if (!in_frame || layout_.offsets.contains(declared) || callee.locals.contains(declared)) continue;
      callee.locals[declared] = round_up(callee.local_end, declared->alignment);
      callee.local_end = callee.locals[declared] + declared->size;
    }
  }
  out_.local_bytes = std::max(out_.local_bytes, callee.local_end);
  for (u32 i = 0; i < body.size(); ++i) {
    if (body[i].opcode.empty()) {
      place_label(callee.first_label + i);
    } else {
      decode(body[i]);
    }
  }
  place_label(callee.first_label + static_cast<u32>(body.size()));
  frame_ = caller;
}

void decoder::decode(const statement& step) {
  step_ = &step;
  std::string_view rest = step.opcode;
  name_ = next_word(rest, '.');
  modifiers_.clear();
  while (!rest.empty()) modifiers_.push_back(next_word(rest, '.'));
  mode = {};
  operands_read_ = 0;
  guard_ = guard_flip_ = 0;
  if (step.guard) {
    guard_ = input(operand{.name = step.guard->name}, type::pred).at;
    guard_flip_ = step.guard->negated ? all_lanes : 0;
  }
  if (name_ == "call") return decode_call();
  const bool known = decode_flow() || decode_memory(*this) || decode_conversion(*this) ||
                     decode_comparison(*this) || decode_warp(*this) || decode_float(*this) ||
                     decode_integer(*this) || decode_matrix(*this) || decode_multimem(*this);
  if (!known) unsupported();
  if (!modifiers_.empty()) unsupported(fmt::format("(the modifier .{})", modifiers_[0]));
  if (operands_read_ < step.operands.size()) invalid("too many operands");
}

bool decoder::decode_flow() {
  const auto jump = [&](flow control, std::size_t target, const std::vector<value>& inputs) {
    take("uni");
    instruction& made = emit(nullptr, {}, inputs);
    made.control = control;
    made.target = static_cast<u32>(target);
  };
  if (name_ == "bra") {
    jump(flow::branch, frame_->first_label + find_label(at(0)), {});
  } else if (name_ == "brx") {
    take_one("idx");
    std::vector<u32> table;
    for (const operand& target : frame_->body->body[find_label(at(1))].operands) {
      table.push_back(frame_->first_label + static_cast<u32>(find_label(target)));
    }
    jump(flow::indexed_branch, out_.branch_tables.size(), {input(0, type::u32)});
    out_.branch_tables.push_back(std::move(table));
  } else if (name_ == "ret" && frame_->caller != nullptr) {
    jump(flow::branch, frame_->first_label + frame_->body->body.size(), {});
  } else if (name_ == "ret" || name_ == "exit") {
    jump(flow::exit, 0, {});
  } else if (name_ == "trap" || name_ == "brkpt") {
    emit(run_trap, {}, {});
  } else if (name_ == "machine_code") {  // the driver's body for a kernel whose PTX it lacks
    throw fault(
        fault_kind::unsupported_instruction,
        fmt::format("kernel {} has only machine code, and no file in MEDUSA_EMULATOR_PTX_DIRECTORY has it",
                    out_.name));
  } else {
    return false;
  }
  return true;
}

u64 decoder::argument_offset(const operand& written, const declaration& formal) {
  const declaration* actual = find(written.name);
  if (formal.where != space::param || actual == nullptr || !frame_->locals.contains(actual)) {
    unsupported("with an argument that is not a .param variable");
  }
  if (formal.size != 0 && actual->size != formal.size)
    invalid(fmt::format("{} has the wrong size", written.name));
  return local_offset(*actual);
}

void decoder::decode_call() {
  take("uni");
  if (!modifiers_.empty()) unsupported();
  std::size_t next = 0;
  const auto list = [&] {
    const bool present = next < operand_count() && at(next).shape == operand::form::list;
    return present ? at(next++).items : std::vector<operand>{};
  };
  const std::vector<operand> results = list();
  const std::string_view name = at(next++).name;
  const std::vector<operand> arguments = list();
  if (next < operand_count()) unsupported("through a pointer");
  const auto found = source_.functions_by_name.find(name);
  if (found == source_.functions_by_name.end() || found->second->entry) {
    invalid(fmt::format("'{}' is not a device function", name));
  }
  const function& body = *found->second;
  if (results.size() != body.results.size() || arguments.size() != body.parameters.size()) {
    invalid(fmt::format("the arguments do not match {}", name));
  }
  if (!body.defined) return decode_system_call(body, results, arguments);
  for (const frame* outer = frame_; outer != nullptr; outer = outer->caller) {
    if (outer->body == &body) unsupported(fmt::format("of {}, which is recursive", name));
  }
  if (frame_->depth == deepest_call) unsupported("this deep");

  frame callee{.body = &body, .caller = frame_, .depth = frame_->depth + 1, .local_end = frame_->local_end};
  for (std::size_t i = 0; i < results.size(); ++i) {
    callee.locals[body.results[i]] = argument_offset(results[i], *body.results[i]);
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    callee.locals[body.parameters[i]] = argument_offset(arguments[i], *body.parameters[i]);
  }
  const u32 after = new_labels(1);
  if (step_->guard) {
    instruction& skip = emit(nullptr, {}, {});
    skip.control = flow::branch;
    skip.guard_flip = ~skip.guard_flip;
    skip.target = after;
  }
  expand(callee);
  place_label(after);
}

// The handler gets the local addresses of the result, if there is one, and of each argument.
void decoder::decode_system_call(const function& callee, const std::vector<operand>& results,
                                 const std::vector<operand>& arguments) {
  const bool prints = callee.name == "vprintf" && results.size() == 1 && arguments.size() == 2;
  const bool asserts = callee.name == "__assertfail" && results.empty() && arguments.size() == 5;
  if (!prints && !asserts) unsupported(fmt::format("of the external function {}", callee.name));
  std::vector<value> addresses;
  if (prints) addresses.push_back(literal(argument_offset(results[0], *callee.results[0]), type::u64));
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    addresses.push_back(literal(argument_offset(arguments[i], *callee.parameters[i]), type::u64));
  }
  emit(prints ? run_printf : run_failed_assertion, {}, addresses);
}

program compile(const syntax& source, const kernel_layout& layout) {
  return decoder(source, layout).finish();
}

}  // namespace medusa::emulator::ptx
