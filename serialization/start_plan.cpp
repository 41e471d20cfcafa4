#include "serialization/start_plan.hpp"

#include <algorithm>

#include "serialization/consistency.hpp"
#include "serialization/plan_schema.hpp"
#include "serialization/wire.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

bool stays_in_its_folder(const std::string& path) {
  const std::string whole = '/' + path + '/';
  return whole.find('\0') == std::string::npos && whole.find("//") == std::string::npos &&
         whole.find("/./") == std::string::npos && whole.find("/../") == std::string::npos;
}

void check_files(const std::vector<cached_file>& files) {
  for (const cached_file& each : files) {
    if (!stays_in_its_folder(each.path))
      fail<damaged_archive>("{} is not a path inside a cache", in_quotes(each.path));
    check_consistency(each.bytes);
  }
}

void check_read(const read_file_record& read) {
  const auto is_inside = [&](range part) { return range{0, read.size}.holds(part); };
  if (!read.path.starts_with('/') || read.size > INT64_MAX || !std::ranges::all_of(read.parts, is_inside))
    fail<damaged_archive>("{} is not an absolute path with parts inside its file", in_quotes(read.path));
}

}  // namespace

void put_plan(chunk_sink& sink, const plan_record& plan) {
  sink.put(std::string(plan_magic) + wire::encode(plan));
}

std::optional<plan_record> get_plan(const archive& opened) {
  const std::optional<chunk_id> id = opened.chunk_before_index();
  const std::string bytes = id ? opened.get(*id) : "";
  if (!bytes.starts_with(plan_magic)) return std::nullopt;
  constexpr std::string_view what = "the start plan";
  auto plan = wire::decode<plan_record>(std::string_view(bytes).substr(plan_magic.size()), what);
  try {
    check_files(plan.start_cache);
    for (const cache_record& cache : plan.caches) check_files(cache.files);
    std::ranges::for_each(plan.reads, check_read);
  } catch (...) {
    wire::rethrow_about(what);
  }
  return plan;
}

void check_plan(const archive& opened) {
  const std::optional<plan_record> plan = get_plan(opened);
  if (!plan) return;
  const auto check = [&](const cached_file& each) { for_each_piece(opened, each, [](std::string_view) {}); };
  std::ranges::for_each(plan->start_cache, check);
  for (const cache_record& cache : plan->caches) std::ranges::for_each(cache.files, check);
}

void for_each_piece(const chunk_source& source, const cached_file& stored,
                    const std::function<void(std::string_view)>& take) {
  std::uint64_t left = stored.bytes.size;
  for (const chunk_id& piece : stored.bytes.pieces) {
    const std::uint64_t size = std::min(left, limits::piece_bytes);
    take(get_blob(source, {size, {piece}}));
    left -= size;
  }
}

std::uint64_t size_of(const std::vector<cached_file>& files) {
  std::uint64_t total = 0;
  for (const cached_file& each : files) total += each.bytes.size;
  return total;
}

std::uint64_t bytes_to_read(const read_file_record& read) {
  std::uint64_t total = read.parts.empty() ? read.size : 0;
  for (const range& part : read.parts) total += part.size;
  return total;
}

}  // namespace medusa
