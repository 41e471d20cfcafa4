// Turns statements into instructions. Each opcode's decoder takes the modifiers that it
// implements, and one that is left over makes the instruction unsupported.
#pragma once

#include <initializer_list>
#include <map>
#include <tuple>

#include "emulator/ptx/program.hpp"
#include "emulator/ptx/vector_level.hpp"

namespace medusa::emulator::ptx {

// Removes the first word from a list, and returns it.
std::string_view next_word(std::string_view& list, char separator);

// Whether `word` is in a list such as "u16 u32 u64".
[[nodiscard]] bool listed(std::string_view list, std::string_view word);

class decoder {
 public:
  // Loads, stores and conversions may name a register that is wider than their type.
  enum class fit : u8 { exact, or_wider };

  struct address {
    value base;
    u64 offset = 0;
  };

  decoder(const syntax& source, const kernel_layout& layout);
  [[nodiscard]] program finish() &&;

  void note_atomic_rounding() { out_.rounds_atomically = true; }

  // The statement's opcode and modifiers. Lists are separated by spaces.
  [[nodiscard]] std::string_view name() const { return name_; }
  [[nodiscard]] bool has_type(std::string_view list) const;
  bool take(std::string_view modifier) { return take_any(modifier).has_value(); }
  std::optional<u8> take_any(std::string_view list);  // its place in the list
  u8 take_one(std::string_view list);
  type take_type(std::string_view list);
  [[noreturn]] void unsupported(std::string_view detail = {}) const;
  [[noreturn]] void invalid(std::string_view what) const;

  // The statement's operands.
  [[nodiscard]] std::size_t operand_count() const { return step_->operands.size(); }
  const operand& at(std::size_t index);
  std::span<const operand> elements_at(std::size_t index, unsigned count);  // of `{a, b}`, or of a bare `a`
  [[nodiscard]] bool is_predicate(const operand& written) const;
  value input(const operand& written, type t, fit width = fit::exact);
  value output(const operand& written, type t, fit width = fit::exact);
  value input(std::size_t index, type t) { return input(at(index), t); }
  value output(std::size_t index, type t) { return output(at(index), t); }
  address address_at(std::size_t index, space& where);  // a function's .param becomes .local
  value temporary(type t);
  value literal(u64 bits, type t);

  instruction& emit(handler run, const std::vector<value>& outputs, const std::vector<value>& inputs);

  // Emits a lane-by-lane operation. Its vector form, if it has one, is found by `vector_name`.
  void compute(std::string_view vector_name, scalar_function scalar, value result,
               const std::vector<value>& inputs);
  void compute(scalar_function scalar, value result, const std::vector<value>& inputs) {
    compute(step_->opcode, scalar, result, inputs);
  }
  // The same for `d, a, b...` of one type, which is `mode.as`.
  void compute_uniform(scalar_function scalar, std::size_t input_count);
  // The same for operands that each pack two of `mode.as`.
  void compute_halves(scalar_function scalar, std::size_t input_count);
  void copy(value to, value from);  // extends as `from.as` says

  const vector_level level = chosen_vector_level();
  modifiers mode;
  value carry;

 private:
  // One expansion of a function.
  struct frame {
    const function* body = nullptr;
    const frame* caller = nullptr;
    std::size_t depth = 0;
    u32 first_label = 0;  // a label for each statement, then one for the end
    u64 local_end = 0;
    std::map<std::pair<const declaration*, std::string_view>, u32> registers;
    std::map<const declaration*, u64> locals;
  };

  void expand(frame& callee);
  void decode(const statement& step);
  bool decode_flow();
  void decode_call();
  void decode_system_call(const function& callee, const std::vector<operand>& results,
                          const std::vector<operand>& arguments);
  void place_label(u32 label);
  [[nodiscard]] u32 new_labels(std::size_t count);
  [[nodiscard]] std::size_t find_label(const operand& written) const;
  [[nodiscard]] const declaration* find(std::string_view name) const;
  u64 local_offset(const declaration& variable);
  u64 argument_offset(const operand& written, const declaration& formal);
  value new_register(type t, bool is_temporary);
  value named_register(const declaration& declared, std::string_view name, type t, fit width);
  value preset_register(preset::source from, u64 index, u64 addend, type t);
  value special_register(std::string_view name, type t);
  operand without_index(const operand& element, operand::form shape);
  value address_of(const declaration& variable, u64 addend, type t);

  const syntax& source_;
  const kernel_layout& layout_;
  program out_;
  std::vector<virtual_register> registers_;
  std::map<std::tuple<preset::source, u64, u64, storage>, u32> presets_;
  std::vector<u32> labels_;
  frame* frame_ = nullptr;

  const statement* step_ = nullptr;
  std::string_view name_;
  std::vector<std::string_view> modifiers_;
  std::size_t operands_read_ = 0;
  u32 guard_ = 0;
  u32 guard_flip_ = 0;
};

// Each returns false if the opcode is not one of its own.
bool decode_comparison(decoder& d);
bool decode_conversion(decoder& d);
bool decode_float(decoder& d);
bool decode_integer(decoder& d);
bool decode_matrix(decoder& d);
bool decode_memory(decoder& d);
bool decode_multimem(decoder& d);
bool decode_warp(decoder& d);

}  // namespace medusa::emulator::ptx
