#include "samples/llm/engine/step.hpp"

#include <cstring>
#include <numeric>

#include "samples/llm/log.hpp"

namespace medusa::llm {
namespace {

template <typename T>
void append(std::string& bytes, const std::vector<T>& values) {
  const std::size_t count = values.size();
  bytes.append(reinterpret_cast<const char*>(&count), sizeof count);
  bytes.append(reinterpret_cast<const char*>(values.data()), count * sizeof(T));
}

template <typename T>
std::vector<T> take(std::string_view& bytes, std::size_t count) {
  if (count > bytes.size() / sizeof(T)) fail("rank 0 sent something other than a step");
  std::vector<T> values(count);
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(values.data()), count * sizeof(T)));
  return values;
}

template <typename T>
std::vector<T> take_counted(std::string_view& bytes) {
  return take<T>(bytes, take<std::size_t>(bytes, 1).front());
}

}  // namespace

step padded(step work, int tokens, int sequences, int table_width) {
  work.tokens.resize(tokens, {.position = padding_position});
  work.block_tables.resize(static_cast<std::size_t>(sequences) * table_width);
  work.sampled_rows.resize(sequences);
  std::iota(work.sampled_rows.begin(), work.sampled_rows.end(), 0);
  return work;
}

std::string to_bytes(const step& work) {
  std::string bytes;
  append(bytes, work.tokens);
  append(bytes, work.block_tables);
  append(bytes, work.sampled_rows);
  return bytes;
}

step step_from(std::string_view bytes) {
  return {take_counted<token_input>(bytes), take_counted<int>(bytes), take_counted<int>(bytes)};
}

}  // namespace medusa::llm
