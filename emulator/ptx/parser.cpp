// Reads a module's text into its syntax. What an instruction means is left to the decoders.
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <utility>

#include "emulator/ptx/lexer.hpp"
#include "emulator/ptx/syntax.hpp"

namespace medusa::emulator::ptx {
namespace {

constexpr u64 largest_variable = u64{1} << 40;
using form = operand::form;

template <class Number, class... Base>
bool read_whole(std::string_view text, Number& value, Base... base) {
  const char* const first = text.data();
  const auto [end, error] = std::from_chars(first, first + text.size(), value, base...);
  return error == std::errc{} && end == first + text.size();
}

std::optional<space> space_named(std::string_view word) {
  if (word == ".reg") return space::reg;
  if (word == ".global") return space::global;
  if (word == ".const") return space::constant;
  if (word == ".shared") return space::shared;
  if (word == ".local") return space::local;
  if (word == ".param") return space::param;
  return std::nullopt;
}

class parser {
 public:
  parser(lexer& in, syntax& out, std::size_t first_variable = 0)
      : in_(in), out_(out), first_variable_(first_variable) {}

  void read_module() {
    read_header();
    while (!in_.peek().empty() && in_.peek() != ".version") {
      if (skip_annotation()) continue;
      const bool external = in_.accept(".extern");
      if (!external && !in_.accept(".visible") && !in_.accept(".weak")) in_.accept(".common");
      if (in_.peek() == ".entry" || in_.peek() == ".func") {
        read_function();
      } else if (const auto where = space_named(in_.peek()); where && where < space::local) {
        read_declarations(out_.names, external);
      } else {
        in_.unexpected("a function or a variable");
      }
    }
  }

  void read_body(function& owner) {
    in_.expect("{");
    in_body_ = true;
    std::size_t current = 0;
    while (true) {
      if (skip_annotation()) continue;
      if (in_.accept("{")) {
        owner.scopes.push_back({.parent = current});
        current = owner.scopes.size() - 1;
      } else if (in_.accept("}")) {
        if (current == 0) return;
        current = owner.scopes[current].parent;
      } else if (space_named(in_.peek())) {
        read_declarations(owner.scopes[current].names, false);
      } else {
        read_statement(owner, current);
      }
    }
  }

 private:
  void read_header() {
    in_.expect(".version");
    if (read_number().shape != form::real)
      throw_invalid(in_.line(), ".version needs a major and a minor number");
    in_.expect(".target");
    std::string_view target = in_.peek();
    if (target.ends_with('a') || target.ends_with('f')) target.remove_suffix(1);
    if (!target.starts_with("sm_") || !read_whole(target.substr(3), out_.target)) in_.unexpected("sm_NN");
    in_.next();
    while (in_.accept(",")) in_.name();
    in_.expect(".address_size");
    in_.expect("64");
  }

  // Debugging information and hints to the optimiser.
  bool skip_annotation() {
    if (in_.peek() == ".file" || in_.peek() == ".loc") {
      in_.skip_line();
    } else if (in_.accept(".section")) {
      in_.skip_past("}");
    } else if (in_.accept(".pragma")) {
      in_.skip_past(";");
    } else {
      return false;
    }
    return true;
  }

  operand read_number() {
    const bool negative = in_.accept("-");
    if (!in_.at_number()) in_.unexpected("a number");
    std::string_view text = in_.peek();
    const int prefix = text.size() > 2 && text[0] == '0' ? text[1] | 0x20 : 0;
    operand number{form::integer};
    bool valid = false;
    if (prefix == 'f' || prefix == 'd') {
      number.shape = prefix == 'f' ? form::single : form::real;
      valid = text.size() == (prefix == 'f' ? 10U : 18U) && read_whole(text.substr(2), number.bits, 16);
    } else if (prefix != 'x' && text.find_first_of(".eE") != std::string_view::npos) {
      double value = 0;
      valid = read_whole(text, value);
      number = {.shape = form::real, .bits = std::bit_cast<u64>(value)};
    } else {
      if (text.ends_with('U')) text.remove_suffix(1);
      valid = prefix == 'x' || prefix == 'b' ? read_whole(text.substr(2), number.bits, prefix == 'x' ? 16 : 2)
                                             : read_whole(text, number.bits, text[0] == '0' ? 8 : 10);
    }
    if (!valid) in_.unexpected("a number");
    in_.next();
    if (negative && number.shape == form::integer) number.bits = -number.bits;
    if (negative && number.shape != form::integer)
      number.bits ^= u64{1} << (number.shape == form::single ? 31 : 63);
    return number;
  }

  u64 read_integer(u64 largest = ~u64{0}) {
    const unsigned line = in_.line();
    const operand number = read_number();
    if (number.shape != form::integer) throw_invalid(line, "expected an integer");
    if (number.bits > largest) throw_invalid(line, fmt::format("{} is above {}", number.bits, largest));
    return number.bits;
  }

  u64 read_offset() { return in_.accept("+") || in_.peek() == "-" ? read_integer() : 0; }

  operand read_simple_operand() {
    if (in_.at_number() || in_.peek() == "-") return read_number();
    if (in_.accept("WARP_SZ")) return {.shape = form::integer, .bits = 32};
    operand named;
    named.negated = in_.accept("!");
    named.name = in_.name();
    named.bits = read_offset();
    return named;
  }

  operand read_group(form shape, std::string_view closer) {
    operand group{shape};
    if (in_.accept(closer)) return group;
    do {
      group.items.push_back(read_simple_operand());
    } while (in_.accept(","));
    in_.expect(closer);
    return group;
  }

  operand read_operand() {
    if (in_.accept("(")) return read_group(form::list, ")");
    if (in_.accept("[")) {
      operand address = read_simple_operand();
      address.shape = form::address;
      if (in_.peek() == ",") address.shape = form::list;  // texture coordinates, which no decoder accepts
      if (address.shape == form::list)
        in_.skip_past("]");
      else
        in_.expect("]");
      return address;
    }
    operand first = in_.accept("{") ? read_group(form::vector, "}") : read_simple_operand();
    if (first.shape == form::name && first.bits == 0 && in_.accept("[")) {
      operand element{.shape = form::element, .name = first.name, .items = {read_simple_operand()}};
      in_.expect("]");
      return element;
    }
    if (!in_.accept("|")) return first;
    return {.shape = form::pair, .items = {std::move(first), read_simple_operand()}};
  }

  void read_initial_element(declaration& variable) {
    const std::size_t position = variable.initial_bytes.size();
    variable.initial_bytes.resize(position + bytes_of(variable.element));
    initial_address address{position};
    if (!in_.at_name()) {
      const operand number = read_number();
      if (!in_.accept("(")) {
        const std::optional<u64> bits = literal_bits(number, variable.element);
        if (!bits)
          throw_invalid(in_.line(), fmt::format("the initialiser of {} has the wrong type", variable.name));
        std::memcpy(&variable.initial_bytes[position], &*bits, bytes_of(variable.element));
        return;
      }
      address.byte_mask = number.bits;
    }
    const bool generic = in_.accept("generic");
    if (generic) in_.expect("(");
    address.name = in_.name();
    if (generic) in_.expect(")");
    address.addend = read_offset();
    if (address.byte_mask != 0) in_.expect(")");
    variable.initial_addresses.push_back(address);
  }

  void read_initializer(declaration& variable) {
    if (!variable.unsupported.empty() && in_.peek() == "{") {
      in_.skip_block();
      return;
    }
    std::size_t depth = 0;
    bool nested = false;
    do {
      while (in_.accept("{")) ++depth;
      nested |= depth > 1;
      read_initial_element(variable);
      while (depth > 0 && in_.accept("}")) --depth;
    } while (depth > 0 && in_.accept(","));
    if (depth > 0) in_.unexpected("'}'");
    const u64 size = variable.initial_bytes.size();
    if (variable.size == 0) variable.size = size;
    if (size > variable.size) {
      throw_invalid(variable.line, fmt::format("the initialiser of {} is too long", variable.name));
    }
    if (nested && size < variable.size) variable.unsupported = "short rows";
  }

  // Everything before the name: `.global .align 4 .b8`.
  declaration read_specifiers() {
    declaration common{.line = in_.line()};
    const std::optional<space> where = space_named(in_.peek());
    if (!where) in_.unexpected("a state space");
    in_.next();
    common.where = *where;
    u64 width = 1;
    bool typed = false;
    bool pointer = false;  // what follows .ptr describes the memory that is pointed at
    while (in_.peek().starts_with('.')) {
      if (const auto element = type_named(in_.peek().substr(1))) {
        common.element = *element;
        typed = true;
        in_.next();
      } else if (in_.accept(".align")) {
        const u64 alignment = read_integer(1 << 20);
        if (!std::has_single_bit(alignment)) throw_invalid(common.line, "an alignment is not a power of two");
        if (!pointer) common.alignment = alignment;
      } else if (in_.accept(".attribute")) {
        for (const char* token : {"(", ".managed", ")"}) in_.expect(token);
        common.managed = true;
      } else if (in_.accept(".ptr")) {
        pointer = true;
        if (space_named(in_.peek())) in_.next();
      } else if (common.where != space::reg && (in_.peek() == ".v2" || in_.peek() == ".v4")) {
        width = in_.next() == ".v2" ? 2 : 4;
      } else if (in_.peek() == ".b128" || in_.peek().ends_with("ref") || in_.peek().starts_with(".v")) {
        if (in_.peek() == ".b128") width = 16;
        common.unsupported = in_.next();
        typed = true;
      } else {
        break;
      }
    }
    if (!typed) in_.unexpected("a type");
    if (common.element == type::pred && common.where != space::reg)
      throw_invalid(common.line, ".pred needs .reg");
    common.size = common.stride = width * bytes_of(common.element);
    common.alignment = std::max(common.alignment, common.size);
    return common;
  }

  const declaration* read_declarator(const declaration& common,
                                     std::map<std::string_view, const declaration*>& names) {
    declaration& declared = out_.declarations.emplace_back(common);
    declared.name = in_.name();
    if (declared.where == space::reg && in_.accept("<")) {
      declared.register_count = read_integer(1 << 24);
      in_.expect(">");
    }
    while (declared.where != space::reg && in_.accept("[")) {
      declared.size *=
          in_.peek() == "]" ? 0 : read_integer(largest_variable / std::max<u64>(declared.size, 1));
      in_.expect("]");
    }
    const bool placed_by_driver = declared.where == space::global || declared.where == space::constant;
    if (placed_by_driver && in_.accept("=")) read_initializer(declared);
    const declaration*& known = names[declared.name];
    if (known != nullptr && declared.external) return known;
    if (known != nullptr && !known->external) {
      throw_invalid(declared.line, fmt::format("{} is declared twice", declared.name));
    }
    if (placed_by_driver && in_body_) declared.unsupported = "a global lifetime, inside a function";
    if (placed_by_driver && !declared.external && declared.unsupported.empty()) {
      declared.variable = first_variable_ + out_.variables.size();
      out_.variables.push_back(&declared);
    }
    return known = &declared;
  }

  void read_declarations(std::map<std::string_view, const declaration*>& names, bool external) {
    declaration common = read_specifiers();
    common.external = external;
    do {
      read_declarator(common, names);
    } while (in_.accept(","));
    in_.expect(";");
  }

  std::vector<const declaration*> read_parameters(function& owner) {
    std::vector<const declaration*> list;
    if (!in_.accept("(") || in_.accept(")")) return list;
    do {
      if (in_.peek() != ".param" && (owner.entry || in_.peek() != ".reg")) in_.unexpected(".param");
      list.push_back(read_declarator(read_specifiers(), owner.scopes[0].names));
    } while (in_.accept(","));
    in_.expect(")");
    return list;
  }

  std::array<unsigned, 3> read_dimensions() {
    std::array<unsigned, 3> size{1, 1, 1};
    std::size_t axis = 0;
    do {
      size[axis++] = static_cast<unsigned>(read_integer(1024));
    } while (axis < 3 && in_.accept(","));
    return size;
  }

  void read_tuning(kernel_info& limits) {
    while (true) {
      if (in_.accept(".maxntid")) {
        const auto size = read_dimensions();
        limits.max_threads = std::min(1024U, size[0] * size[1] * size[2]);
      } else if (in_.accept(".reqntid")) {
        limits.required_block = read_dimensions();
      } else if (in_.accept(".reqnctapercluster")) {
        limits.required_cluster = read_dimensions();
      } else if (in_.accept(".minnctapersm") || in_.accept(".maxnctapersm") || in_.accept(".maxnreg") ||
                 in_.accept(".maxclusterrank")) {
        read_integer();
      } else if (!in_.accept(".noreturn") && !in_.accept(".explicitcluster") && !skip_annotation()) {
        return;
      }
    }
  }

  void read_statement(function& owner, std::size_t scope) {
    statement read{.line = in_.line(), .scope = scope};
    if (in_.accept("@")) read.guard = read_simple_operand();
    const std::string_view word = in_.name();
    if (!read.guard && in_.accept(":")) {
      if (!owner.scopes[scope].labels.emplace(word, owner.body.size()).second) {
        throw_invalid(read.line, fmt::format("label {} is defined twice", word));
      }
      if (in_.accept(".branchtargets")) read.operands = read_group(form::list, ";").items;
      if (in_.accept(".callprototype") || in_.accept(".calltargets")) in_.skip_past(";");
    } else {
      read.opcode = word;
      if (in_.peek() != ";") {
        do {
          read.operands.push_back(read_operand());
        } while (in_.accept(","));
      }
      in_.expect(";");
    }
    owner.body.push_back(std::move(read));
  }

  void read_function() {
    const unsigned line = in_.line();
    function& read = out_.functions.emplace_back();
    read.entry = in_.next() == ".entry";
    if (!read.entry) read.results = read_parameters(read);
    read.name = in_.name();
    read.parameters = read_parameters(read);
    read_tuning(read.limits);
    read.defined = !in_.accept(";");
    function*& known = out_.functions_by_name[read.name];
    if (known == nullptr || !known->defined) {
      known = &read;
    } else if (read.defined) {
      throw_invalid(line, fmt::format("{} is defined twice", read.name));
    }
    if (!read.defined) return;
    read.body_line = in_.line();
    read.unread = in_.skip_block();
  }

  lexer& in_;
  syntax& out_;
  std::size_t first_variable_;
  bool in_body_ = false;
};

// Finds `%r7` as itself, or as one of `%r<12>`.
const declaration* find_in(const std::map<std::string_view, const declaration*>& names,
                           std::string_view name) {
  if (const auto found = names.find(name); found != names.end() && found->second->register_count == 0) {
    return found->second;
  }
  const std::size_t digits = name.find_last_not_of("0123456789") + 1;
  const auto found = names.find(name.substr(0, digits));
  u64 index = 0;
  if (found == names.end() || !read_whole(name.substr(digits), index)) return nullptr;
  return index < found->second->register_count ? found->second : nullptr;
}

}  // namespace

const declaration* syntax::find(const function& owner, std::size_t scope, std::string_view name) const {
  while (true) {
    if (const declaration* found = find_in(owner.scopes[scope].names, name)) return found;
    if (scope == 0) return find_in(names, name);
    scope = owner.scopes[scope].parent;
  }
}

std::optional<u64> literal_bits(const operand& literal, type t) {
  const auto as_float = [&] { return std::bit_cast<float>(static_cast<u32>(literal.bits)); };
  switch (literal.shape) {
    case form::integer:
      if (t == type::pred) return literal.bits != 0 ? 1 : 0;
      if (!is_float(t) || literal.bits == 0) return literal.bits;
      break;
    case form::single:
      if (t == type::f32 || t == type::b32) return literal.bits;
      if (t == type::f64) return std::bit_cast<u64>(static_cast<double>(as_float()));
      break;
    case form::real:
      if (t == type::f64 || t == type::b64) return literal.bits;
      if (t == type::f32) return std::bit_cast<u32>(static_cast<float>(std::bit_cast<double>(literal.bits)));
      break;
    default: break;
  }
  return std::nullopt;
}

std::deque<syntax> parse_syntax(const std::string& text) {
  lexer in(text);
  std::deque<syntax> units;
  std::size_t variables = 0;
  do {
    parser(in, units.emplace_back(), variables).read_module();
    variables += units.back().variables.size();
  } while (!in.peek().empty());
  return units;
}

void read_body(syntax& source, function& owner) {
  if (!owner.unread.empty()) {
    try {
      lexer in(std::exchange(owner.unread, {}), owner.body_line);
      parser(in, source).read_body(owner);
    } catch (const fault& raised) {
      owner.problem = raised;
    }
  }
  if (owner.problem) throw fault(*owner.problem);
}

}  // namespace medusa::emulator::ptx
