// A module as it was written. Every name is a view of the module's text.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "emulator/ptx/ptx.hpp"
#include "emulator/ptx/types.hpp"

namespace medusa::emulator::ptx {

struct operand {
  // name+bits, 12, 0f3F800000, 1.5, [name+bits], {a, b}, (a, b), a|b and name[a].
  enum class form : u8 { name, integer, single, real, address, vector, list, pair, element };
  form shape = form::name;
  bool negated = false;
  std::string_view name;
  u64 bits = 0;
  std::vector<operand> items;
};

// An element of an initialiser that is an address, or one byte of it.
struct initial_address {
  u64 position = 0;
  std::string_view name;
  u64 addend = 0;
  u64 byte_mask = 0;
};

struct declaration {
  std::string_view name;
  unsigned line = 0;
  space where = space::reg;
  type element = type::b8;
  u64 size = 0;
  u64 stride = 0;  // the size of one element, which may be a vector
  u64 alignment = 1;
  u64 register_count = 0;  // the 12 of %r<12>
  bool external = false;
  bool managed = false;
  std::size_t variable = 0;      // index into module::variables(), for global and constant ones
  std::string_view unsupported;  // what is not implemented about it, which fails the kernels that name it
  std::vector<std::byte> initial_bytes;
  std::vector<initial_address> initial_addresses;
};

struct statement {
  std::string_view opcode;  // with its modifiers; empty for a label
  unsigned line = 0;
  std::size_t scope = 0;
  std::optional<operand> guard;
  std::vector<operand> operands;  // of a label: its .branchtargets
};

struct scope {
  std::size_t parent = 0;
  std::map<std::string_view, const declaration*> names;
  std::map<std::string_view, std::size_t> labels;  // to statement indices
};

struct function {
  std::string_view name;
  bool entry = false;
  bool defined = false;
  std::vector<const declaration*> results;
  std::vector<const declaration*> parameters;
  std::vector<scope> scopes{1};
  std::vector<statement> body;
  kernel_info limits;
  std::string_view unread;  // the body's text, until read_body
  unsigned body_line = 0;
  std::optional<fault> problem;  // why the body could not be read
};

// One `.version` directive and what follows it.
struct syntax {
  unsigned target = 0;
  std::deque<declaration> declarations;
  std::deque<function> functions;
  std::vector<const declaration*> variables;
  std::map<std::string_view, const declaration*> names;
  std::map<std::string_view, function*> functions_by_name;

  // What `name` means in a scope of a function, or null.
  [[nodiscard]] const declaration* find(const function& owner, std::size_t scope,
                                        std::string_view name) const;
};

// Reads everything but the functions' bodies.
[[nodiscard]] std::deque<syntax> parse_syntax(const std::string& text);

// Fills `owner.body` and its scopes, unless that is done. Throws fault, the same one each time.
void read_body(syntax& source, function& owner);

// A literal's bits as a value of type `t`, or nothing if it cannot be one.
[[nodiscard]] std::optional<u64> literal_bits(const operand& literal, type t);

[[noreturn]] void throw_invalid(unsigned line, std::string_view what);

}  // namespace medusa::emulator::ptx
