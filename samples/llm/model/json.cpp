#include "samples/llm/model/json.hpp"

#include <cmath>
#include <limits>

#include "samples/llm/log.hpp"
#include "samples/llm/model/mapped_file.hpp"

namespace medusa::llm {
namespace {

[[noreturn]] void reject(const json& value, std::string_view name, std::string_view expected) {
  if (value.is_null()) fail("\"{}\" is missing; it must be {}", name, expected);
  fail("\"{}\" must be {}, not {}", name, expected, excerpt(value));
}

// Printing, copying and comparing recurse, so a deep enough value would overflow the stack.
void check_depth(const json& value, int levels_left) {
  if (!value.is_structured()) return;
  if (levels_left == 0) fail("the JSON is nested too deeply");
  for (const json& child : value) check_depth(child, levels_left - 1);
}

}  // namespace

json parse_object(std::string_view text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) fail("this is UTF-16; save it as UTF-8");
  json value;
  try {
    value = json::parse(text.begin(), text.end());
  } catch (const json::exception& error) {
    const std::string_view message = error.what();
    fail("not valid JSON: {}", message.substr(message.find("] ") + 2, 200));
  }
  if (!value.is_object()) fail("expected a JSON object, found {}", value.type_name());
  check_depth(value, 64);
  return value;
}

json read_object(const std::filesystem::path& path) { return parse_object(mapped_file(path).bytes()); }

std::string to_text(const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); }

std::string excerpt(const json& value) {
  const std::string text = to_text(value);
  return text.size() <= 80 ? text : text.substr(0, 77) + "...";
}

const json& field(const json& object, const char* name) {
  static const json absent;
  const auto found = object.find(name);
  return found == object.end() ? absent : *found;
}

const json& object_field(const json& object, const char* name) {
  const json& value = field(object, name);
  if (!value.is_object()) reject(value, name, "an object");
  return value;
}

const json& array_field(const json& object, const char* name) {
  const json& value = field(object, name);
  if (!value.is_array()) reject(value, name, "an array");
  return value;
}

std::int64_t as_integer(const json& value, std::string_view name, std::int64_t least, std::int64_t most) {
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number != std::floor(number) || number < static_cast<double>(least) ||
      number > static_cast<double>(most)) {
    reject(value, name, fmt::format("a whole number from {} to {}", least, most));
  }
  return static_cast<std::int64_t>(number);
}

int count_field(const json& object, const char* name, std::optional<int> fallback) {
  const json& value = field(object, name);
  if (value.is_null() && fallback) return *fallback;
  return static_cast<int>(as_integer(value, name, 1, std::numeric_limits<int>::max()));
}

double positive_field(const json& object, const char* name, std::optional<double> fallback) {
  const json& value = field(object, name);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_number() || value.get<double>() <= 0) reject(value, name, "a number above 0");
  return value.get<double>();
}

bool flag_field(const json& object, const char* name, bool fallback) {
  const json& value = field(object, name);
  if (value.is_null()) return fallback;
  if (!value.is_boolean()) reject(value, name, "true or false");
  return value.get<bool>();
}

std::string text_field(const json& object, const char* name, const char* fallback) {
  const json& value = field(object, name);
  if (value.is_null() && fallback != nullptr) return fallback;
  if (!value.is_string()) reject(value, name, "a string");
  return value.get<std::string>();
}

}  // namespace medusa::llm
