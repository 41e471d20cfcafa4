#include "samples/llm/model/checkpoint.hpp"

#include <bit>
#include <cmath>
#include <cstring>

namespace medusa::llm {
namespace {

float from_fp16(std::uint16_t bits) {
  const int exponent = bits >> 10 & 0x1f;
  const auto fraction = static_cast<float>(bits & 0x3ff);
  float magnitude = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 0x1f) magnitude = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 != 0 ? -magnitude : magnitude;
}

}  // namespace

const char* name_of(number_format format) {
  if (format == number_format::fp32) return "fp32";
  return format == number_format::fp16 ? "fp16" : "bf16";
}

std::size_t size_of(number_format format) { return format == number_format::fp32 ? 4 : 2; }

std::vector<float> to_floats(std::string_view bytes, number_format format) {
  std::vector<float> numbers(bytes.size() / size_of(format));
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, bytes.data() + i * size_of(format), size_of(format));
    if (format == number_format::bf16) bits <<= 16;
    numbers[i] = format == number_format::fp16 ? from_fp16(bits) : std::bit_cast<float>(bits);
  }
  return numbers;
}

}  // namespace medusa::llm
