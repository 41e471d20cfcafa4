#include "serialization/evidence.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "serialization/schema.hpp"
#include "serialization/wire.hpp"
#include "support/file.hpp"

namespace medusa {
namespace {

std::string plan_path(const std::string& folder) { return folder + "/plan"; }

std::string request_path(const std::string& folder, request which) {
  return fmt::format("{}/request-{}", folder, static_cast<int>(which));
}

}  // namespace

range block_of(range area, std::uint64_t number) {
  const std::uint64_t step = block_bytes(area.size);
  return {area.address + number * step, std::min(step, area.size - number * step)};
}

memory_span block_of(const memory_span& area, std::uint64_t number) {
  const range block = block_of(range{area.offset, area.size}, number);
  return {area.holder, block.address, block.size};
}

bool any_overlaps(const std::set<memory_span>& spans, const memory_span& wanted) {
  const auto next = spans.lower_bound({wanted.holder, wanted.offset, 0});
  return (next != spans.end() && next->overlaps(wanted)) ||
         (next != spans.begin() && std::prev(next)->overlaps(wanted));
}

void write_plan(const std::string& folder, const evidence_plan& plan) {
  file(plan_path(folder), O_WRONLY | O_CREAT | O_EXCL, 0600).write(wire::encode(plan));
}

evidence_plan read_plan(const std::string& folder) {
  if (access(plan_path(folder).c_str(), F_OK) != 0) return {};
  return wire::decode<evidence_plan>(read_whole_file(plan_path(folder)), "the plan of a start");
}

void make_request(const std::string& folder, request which) {
  const file created(request_path(folder, which), O_WRONLY | O_CREAT, 0600);
}

bool is_requested(const std::string& folder, request which) {
  return access(request_path(folder, which).c_str(), F_OK) == 0;
}

}  // namespace medusa
