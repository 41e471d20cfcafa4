#include "serialization/wire.hpp"

#include <protozero/varint.hpp>

#include <algorithm>
#include <bit>
#include <cstring>

#include "support/text.hpp"

namespace medusa::wire {
namespace {

static_assert(std::endian::native == std::endian::little && sizeof(digest) == 16);

constexpr std::size_t most_varint_bytes = protozero::max_varint_length;

std::string_view bytes_of(const digest& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace

void budget::spend(std::uint64_t count, std::uint64_t bytes_each) {
  std::uint64_t bytes = 0;
  if (__builtin_mul_overflow(count, bytes_each, &bytes) || bytes > left_) {
    fail<damaged_archive>("a record passes the limit of {} in memory", size_text(limits::decoded_bytes));
  }
  left_ -= bytes;
}

// With room for a tag and a number before them.
void writer::make_room(std::size_t bytes) {
  const std::size_t needed = size_ + bytes + 2 * most_varint_bytes;
  if (needed > bytes_.size()) bytes_.resize(needed + std::max<std::size_t>(size_, 256));
}

void writer::put_varint(std::uint64_t value) { size_ += protozero::write_varint(&bytes_[size_], value); }

void writer::put_tag(protozero::pbf_wire_type type) { put_varint(protozero::tag_and_type(field_, type)); }

writer::open_field writer::open() {
  const std::size_t start = size_;
  make_room(0);
  put_tag(protozero::pbf_wire_type::length_delimited);
  return {start, ++size_};
}

void writer::close(const open_field& field, bool keeps_if_empty) {
  const std::size_t length = size_ - field.contents;
  if (const std::size_t more = protozero::length_of_varint(length) - 1; more != 0) {
    make_room(0);
    std::memmove(&bytes_[field.contents + more], &bytes_[field.contents], length);
    size_ += more;
  }
  protozero::write_varint(&bytes_[field.contents - 1], length);
  if (length == 0 && !keeps_if_empty) size_ = field.start;
}

void writer::put_bytes(std::string_view bytes) {
  make_room(bytes.size());
  put_tag(protozero::pbf_wire_type::length_delimited);
  put_varint(bytes.size());
  size_ += bytes.copy(&bytes_[size_], bytes.size());
}

void writer::put_number(std::uint64_t value) {
  make_room(0);
  put_tag(protozero::pbf_wire_type::varint);
  put_varint(value);
}

void writer::put(std::int64_t value) { put(protozero::encode_zigzag64(value)); }

void writer::put(const std::string& value) {
  memory_.spend(value.size(), 1);
  if (!value.empty()) put_bytes(value);
}

void writer::put(const digest& value) {
  if (value != digest{}) put_bytes(bytes_of(value));
}

void writer::put(const std::vector<digest>& values) {
  memory_.spend(values.size(), sizeof(digest));
  for (const digest& value : values) put_bytes(bytes_of(value));
}

void writer::put(const std::vector<std::uint64_t>& values) {
  memory_.spend(values.size(), sizeof(std::uint64_t));
  if (values.empty()) return;
  const open_field field = open();
  std::uint64_t all_bits = 0;
  for (const std::uint64_t value : values) all_bits |= value;
  make_room(values.size() * protozero::length_of_varint(all_bits));
  char* next = &bytes_[size_];
  for (const std::uint64_t value : values) next += protozero::write_varint(next, value);
  size_ = next - bytes_.data();
  close(field, false);
}

reader::reader(std::string_view bytes, budget& memory) : input_(bytes.data(), bytes.size()), memory_(memory) {
  advance();
}

void reader::advance() { field_ = input_.next() ? input_.tag() : 0; }

void reader::finish() const {
  if (field_ != 0) fail<damaged_archive>("field {} is unknown, repeated or out of order", field_);
}

void reader::expect(protozero::pbf_wire_type type) const {
  if (input_.wire_type() != type) fail<damaged_archive>("field {} has the wrong type", field_);
}

std::uint64_t reader::take_number(std::uint64_t highest) {
  expect(protozero::pbf_wire_type::varint);
  const std::uint64_t value = input_.get_uint64();
  if (value > highest) fail<damaged_archive>("field {} is {}, and may be at most {}", field_, value, highest);
  advance();
  return value;
}

std::string_view reader::take_bytes() {
  expect(protozero::pbf_wire_type::length_delimited);
  const protozero::data_view bytes = input_.get_view();
  advance();
  return {bytes.data(), bytes.size()};
}

std::size_t reader::pay_for_repeats(std::size_t bytes_each) {
  protozero::pbf_reader ahead = input_;
  std::size_t count = 0;
  do {
    memory_.spend(1, bytes_each);
    ++count;
    ahead.skip();
  } while (ahead.next() && ahead.tag() == field_);
  return count;
}

void reader::take(std::int64_t& value) { value = protozero::decode_zigzag64(take_number(UINT64_MAX)); }

void reader::take(std::string& value) {
  const std::string_view bytes = take_bytes();
  memory_.spend(bytes.size(), 1);
  value = bytes;
}

void reader::take(digest& value) {
  const std::string_view bytes = take_bytes();
  if (bytes.size() != sizeof value)
    fail<damaged_archive>("a digest has {}", count_text(bytes.size(), "byte"));
  std::memcpy(&value, bytes.data(), sizeof value);
}

void reader::take(std::vector<std::uint64_t>& values) {
  const std::string_view bytes = take_bytes();
  const std::size_t count = std::ranges::count_if(bytes, [](char byte) { return (byte & 0x80) == 0; });
  memory_.spend(count, sizeof(std::uint64_t));
  values.resize(count);
  const char* next = bytes.data();
  const char* const end = next + bytes.size();
  for (std::uint64_t& value : values) value = protozero::decode_varint(&next, end);
  if (next != end) fail<damaged_archive>("a list of numbers ends inside a number");
}

void rethrow_about(std::string_view what) {
  try {
    throw;
  } catch (const damaged_archive& problem) {
    fail<damaged_archive>("{} is damaged: {}", what, problem.what());
  } catch (const protozero::exception& problem) {
    fail<damaged_archive>("{} is damaged: it is not protobuf ({})", what, problem.what());
  }
}

}  // namespace medusa::wire
