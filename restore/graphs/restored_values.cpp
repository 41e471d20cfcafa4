#include "restore/graphs/restored_values.hpp"

namespace medusa {
namespace {

// Smaller values, such as sizes and addresses, always stay in memory, so getting one cannot fail.
constexpr std::uint64_t large_value_bytes = 4096;

}  // namespace

void restored_values::add_stage(restored_stage& stage) {
  const std::lock_guard lock(mutex_);
  for (std::size_t i = 0; i < stage.values.size(); ++i) {
    const value_record& record = stage.record.values[i];
    value added{std::move(stage.values[i])};
    if (record.bytes.size > large_value_bytes) {
      added.stored = record.bytes;
      for (const patch& one : record.patches)
        added.patches.push_back({one.offset, {.address = stage.address(one.target)}});
    }
    values_.try_emplace(record.key, std::move(added));
  }
  stage.values.clear();
}

void restored_values::withdraw(const stage_record& stage) {
  const std::lock_guard lock(mutex_);
  for (const value_record& record : stage.values) {
    by_key::node_type removed = values_.extract(record.key);
    if (removed && removed.mapped().is_handed_out) withdrawn_.push_back(std::move(removed));
  }
}

std::optional<std::string_view> restored_values::get(const std::string& key) {
  const std::lock_guard lock(mutex_);
  const auto found = values_.find(key);
  if (found == values_.end()) return std::nullopt;
  value& wanted = found->second;
  if (!wanted.bytes) {
    std::string bytes = get_blob(chunks_, wanted.stored);
    restored_stage().apply(wanted.patches, bytes);
    wanted.bytes = std::move(bytes);
  }
  wanted.is_handed_out = true;
  return *wanted.bytes;
}

void restored_values::drop_unused() {
  const std::lock_guard lock(mutex_);
  for (auto& [key, one] : values_) {
    if (one.stored.size != 0 && !one.is_handed_out) one.bytes.reset();
  }
}

}  // namespace medusa
