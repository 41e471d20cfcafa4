// Protobuf's wire format, driven in both directions by one table of fields for each record.
//
// A record's table is a function `wire_fields(record, visit)` that passes its members to `visit`. The first
// is field 1. Fields are written in order and left out when they are zero, as libprotobuf does for proto3.
// The reader refuses any other order, and any field that the table lacks.
#pragma once

#include <protozero/pbf_reader.hpp>

#include <concepts>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "serialization/chunks.hpp"

namespace medusa::wire {

struct any_visitor {
  void operator()(auto&...) const {}
};

template <typename Record>
concept message = requires(Record& record) { wire_fields(record, any_visitor{}); };

template <std::size_t>
struct any_member {
  template <typename Member>
  operator Member() const;
};

template <typename Record, std::size_t... Numbers>
constexpr bool has_more_members(std::index_sequence<Numbers...>) {
  return requires { Record{any_member<Numbers>{}..., any_member<0>{}}; };
}

// Limits the memory of one decoded record. Two bytes of input can stand for a struct of hundreds, so the
// decoder charges this budget before it allocates. The encoder charges the same amounts, so that it writes
// nothing that cannot be read.
class budget {
 public:
  void spend(std::uint64_t count, std::uint64_t bytes_each);
  [[nodiscard]] std::uint64_t spent() const { return limits::decoded_bytes - left_; }

 private:
  std::uint64_t left_ = limits::decoded_bytes;
};

class writer {
 public:
  template <message Record>
  [[nodiscard]] static std::string encode(const Record& record, budget& memory, std::string buffer) {
    writer out(memory, std::move(buffer));
    out.put_fields(record);
    out.bytes_.resize(out.size_);
    return std::move(out.bytes_);
  }

 private:
  writer(budget& memory, std::string buffer) : memory_(memory), bytes_(std::move(buffer)) {}

  template <message Record>
  void put_fields(const Record& record) {
    const std::uint32_t outer = std::exchange(field_, 0);
    // One table serves both directions, so it takes a record that is not const.
    wire_fields(const_cast<Record&>(record), [&](const auto&... members) {
      static_assert(!has_more_members<Record>(std::make_index_sequence<sizeof...(members)>()),
                    "add the new member to the end of the record's wire_fields, and to schema.proto");
      ((++field_, put(members)), ...);
    });
    field_ = outer;
  }

  // A field whose length is not known yet is written in place, and moved up if that needs a second byte.
  struct open_field {
    std::size_t start;
    std::size_t contents;
  };
  open_field open();
  void close(const open_field& field, bool keeps_if_empty);

  void make_room(std::size_t bytes);
  void put_varint(std::uint64_t value);  // the caller has called make_room
  void put_tag(protozero::pbf_wire_type type);
  void put_number(std::uint64_t value);
  void put_bytes(std::string_view bytes);
  void put(std::uint64_t value) {
    if (value != 0) put_number(value);
  }
  void put(std::uint32_t value) { put(std::uint64_t{value}); }
  void put(bool value) { put(std::uint64_t{value}); }
  void put(std::int64_t value);
  void put(const std::string& value);
  void put(const digest& value);
  void put(const std::vector<digest>& values);
  void put(const std::vector<std::uint64_t>& values);

  template <typename Enum>
    requires std::is_enum_v<Enum>
  void put(Enum value) {
    put(static_cast<std::uint64_t>(value));
  }

  template <message Record>
  void put(const Record& record) {
    const open_field field = open();
    put_fields(record);
    close(field, false);
  }

  template <message Record>
  void put(const std::vector<Record>& records) {
    if (records.empty()) return;
    memory_.spend(records.size(), sizeof(Record));
    for (const Record& record : records) {
      const open_field field = open();
      put_fields(record);
      close(field, true);
    }
  }

  budget& memory_;
  std::string bytes_;
  std::size_t size_ = 0;  // of `bytes_`, how much is written
  std::uint32_t field_ = 0;
};

class reader {
 public:
  template <message Record>
  static void decode(std::string_view bytes, Record& record, budget& memory) {
    reader in(bytes, memory);
    wire_fields(record, [&](auto&... members) {
      std::uint32_t number = 0;
      ((in.field_ == ++number ? in.take(members) : clear(members)), ...);
    });
    in.finish();
  }

 private:
  reader(std::string_view bytes, budget& memory);

  // An absent number is zero, whatever its member starts as.
  template <typename Member>
  static void clear(Member& member) {
    if constexpr (std::is_scalar_v<Member>) member = {};
  }

  void advance();
  void finish() const;
  void expect(protozero::pbf_wire_type type) const;
  std::uint64_t take_number(std::uint64_t highest);
  std::string_view take_bytes();
  // Returns how often the current field repeats, and charges the budget for that many elements.
  std::size_t pay_for_repeats(std::size_t bytes_each);

  void take(std::uint64_t& value) { value = take_number(UINT64_MAX); }
  void take(std::uint32_t& value) { value = static_cast<std::uint32_t>(take_number(UINT32_MAX)); }
  void take(bool& value) { value = take_number(1) != 0; }
  void take(std::int64_t& value);
  void take(std::string& value);
  void take(digest& value);
  void take(std::vector<std::uint64_t>& values);

  template <typename Enum>
    requires std::is_enum_v<Enum>
  void take(Enum& value) {
    value = static_cast<Enum>(take_number(static_cast<std::uint64_t>(wire_last(value))));
  }

  template <message Record>
  void take(Record& record) {
    decode(take_bytes(), record, memory_);
  }

  template <typename Element>
  void take(std::vector<Element>& elements) {
    elements = std::vector<Element>(pay_for_repeats(sizeof(Element)));
    for (Element& element : elements) take(element);
  }

  protozero::pbf_reader input_;
  budget& memory_;
  std::uint32_t field_ = 0;  // the next one, or 0 at the end
};

// Rethrows the exception in flight as a damaged_archive that begins with `what`, if it is about the data.
[[noreturn]] void rethrow_about(std::string_view what);

// The result takes over the memory of `buffer`.
template <message Record>
[[nodiscard]] std::string encode(const Record& record, std::string buffer = {}) {
  budget memory;
  return writer::encode(record, memory, std::move(buffer));
}

// `what` names the record in messages: "a stage's record".
template <message Record>
[[nodiscard]] Record decode(std::string_view bytes, std::string_view what, budget& memory) {
  try {
    Record record;
    reader::decode(bytes, record, memory);
    return record;
  } catch (...) {
    rethrow_about(what);
  }
}

template <message Record>
[[nodiscard]] Record decode(std::string_view bytes, std::string_view what) {
  budget memory;
  return decode<Record>(bytes, what, memory);
}

}  // namespace medusa::wire
