#include "runtime/rows.hpp"

#include <algorithm>

#include "support/scope_exit.hpp"

namespace medusa {
namespace {

// The slices of a 3D box, or several 2D boxes side by side, make a pattern of rows that repeats.
constexpr std::size_t longest_pattern = 8;
// A pattern that repeats this often is taken without trying longer ones.
constexpr std::size_t ample_repeats = 64;
constexpr std::uint64_t bytes_compared_at_once = 8 << 20;

// Some copies that repeat at constant pitches. Each copy of the pattern becomes one 2D copy.
struct pattern {
  std::size_t length = 1;
  std::size_t repeats = 1;
  std::uint64_t to_pitch = 0;
  std::uint64_t from_pitch = 0;
};

bool follows(const memory_row& earlier, const memory_row& later, std::uint64_t pitch) {
  return later.addresses == range{earlier.addresses.address + pitch, earlier.addresses.size} &&
         later.holder == earlier.holder && later.device == earlier.device && pitch >= later.addresses.size &&
         pitch <= INT32_MAX;
}

// Returns the pattern at the front of `copies` that repeats most often.
pattern first_pattern(std::span<const row_copy> copies) {
  pattern best;
  for (std::size_t length = 1;
       length <= std::min(longest_pattern, copies.size() / 2) && best.repeats < ample_repeats; ++length) {
    const std::uint64_t to_pitch = copies[length].to.addresses.address - copies[0].to.addresses.address;
    const std::uint64_t from_pitch = copies[length].from.addresses.address - copies[0].from.addresses.address;
    std::size_t end = length;
    while (end < copies.size() && follows(copies[end - length].to, copies[end].to, to_pitch) &&
           follows(copies[end - length].from, copies[end].from, from_pitch))
      ++end;
    if (end / length > best.repeats) best = {length, end / length, to_pitch, from_pitch};
  }
  return best;
}

// Enqueues one copy of a pattern, with all its repeats.
void enqueue(device_table& devices, const row_copy& first, const pattern& repeated, CUstream stream) {
  const auto& [to, from] = first;
  const std::uint64_t size = to.addresses.size;
  if (size == 0) return;
  if (repeated.repeats > 1 && to.device == from.device) {
    const CUDA_MEMCPY2D box{.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                            .srcDevice = from.addresses.address,
                            .srcPitch = repeated.from_pitch,
                            .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                            .dstDevice = to.addresses.address,
                            .dstPitch = repeated.to_pitch,
                            .WidthInBytes = size,
                            .Height = repeated.repeats};
    // The driver may refuse a pitch that cuMemAllocPitch did not choose, or unmapped memory between the rows.
    const CUresult status = MEDUSA_TRY(cuMemcpy2DAsync, &box, stream);
    if (status != CUDA_ERROR_INVALID_VALUE) return check_status("cuMemcpy2DAsync", status);
  }
  for (std::size_t row = 0; row < repeated.repeats; ++row) {
    const std::uint64_t target = to.addresses.address + row * repeated.to_pitch;
    const std::uint64_t source = from.addresses.address + row * repeated.from_pitch;
    if (to.device == from.device) {
      MEDUSA_CUDA(cuMemcpyAsync, target, source, size, stream);
    } else {
      MEDUSA_CUDA(cuMemcpyPeerAsync, target, devices.context(to.device), source, devices.context(from.device),
                  size, stream);
    }
  }
}

// Makes copies whose order does not matter.
void copy_in_any_order(device_table& devices, std::span<const row_copy> copies) {
  while (!copies.empty()) {
    const std::uint32_t device = copies.front().to.device;
    const auto other =
        std::ranges::find_if(copies, [&](const row_copy& one) { return one.to.device != device; });
    std::span<const row_copy> rest(copies.begin(), other);
    copies = {other, copies.end()};

    const context_scope scope(devices.context(device));
    CUstream stream = devices.stream(device);
    // The host's bytes must outlive the copies that are under way, even after a failure.
    scope_exit wait([&] { MEDUSA_CLEAN(cuStreamSynchronize, stream); });
    while (!rest.empty()) {
      const pattern found = first_pattern(rest);
      for (const row_copy& one : rest.first(found.length)) enqueue(devices, one, found, stream);
      rest = rest.subspan(found.length * found.repeats);
    }
    MEDUSA_CUDA(cuStreamSynchronize, stream);
    wait.dismiss();
  }
}

// Returns the copies into the rows from consecutive bytes of the host's.
std::vector<row_copy> uploads(std::span<const memory_row> rows, std::string_view bytes) {
  std::vector<row_copy> copies;
  copies.reserve(rows.size());
  std::uint64_t next = address_of(bytes.data());
  for (const memory_row& row : rows) {
    copies.push_back({row, {{next, row.addresses.size}, row.device}});
    next += row.addresses.size;
  }
  return copies;
}

}  // namespace

memory_row row_locator::operator()(range addresses) {
  if (!last_.addresses.holds(addresses.address)) {
    const std::uint32_t device = process_.device_of(addresses.address);
    const range whole = process_.memory.find(addresses.address).value().addresses();
    const std::optional<mapping> mapped = process_.mappings.find(addresses.address);
    last_ = {mapped ? mapped->addresses : whole, device, whole.address};
  }
  return {addresses, last_.device, last_.holder};
}

std::string read_rows(device_table& devices, std::span<const memory_row> rows) {
  std::uint64_t size = 0;
  for (const memory_row& row : rows) size += row.addresses.size;
  std::string bytes(size, '\0');
  std::vector<row_copy> copies = uploads(rows, bytes);
  for (row_copy& one : copies) std::swap(one.to, one.from);
  copy_in_any_order(devices, copies);
  return bytes;
}

void write_rows(device_table& devices, std::span<const memory_row> rows, std::string_view bytes) {
  copy_in_any_order(devices, uploads(rows, bytes));
}

void copy_rows(device_table& devices, std::span<const row_copy> copies) {
  while (!copies.empty()) {
    range_set read;
    range_set written;
    std::size_t independent = 0;
    for (const auto& [to, from] : copies) {
      if (!written.inside(from.addresses).empty() || !written.inside(to.addresses).empty() ||
          !read.inside(to.addresses).empty())
        break;
      read.add(from.addresses);
      written.add(to.addresses);
      ++independent;
    }
    copy_in_any_order(devices, copies.first(independent));
    copies = copies.subspan(independent);
  }
}

std::vector<bool> compare_rows(device_table& devices, std::span<const row_copy> copies) {
  std::vector<bool> are_equal(copies.size(), true);
  std::vector<memory_row> targets;
  std::vector<memory_row> sources;
  std::vector<std::size_t> numbers;  // of the copy that each row is a part of
  std::uint64_t waiting_bytes = 0;
  const auto compare_waiting = [&] {
    const std::string first = read_rows(devices, targets);
    const std::string second = read_rows(devices, sources);
    for (std::size_t i = 0, offset = 0; i < targets.size(); offset += targets[i++].addresses.size) {
      const std::uint64_t size = targets[i].addresses.size;
      if (first.compare(offset, size, second, offset, size) != 0) are_equal[numbers[i]] = false;
    }
    targets.clear();
    sources.clear();
    numbers.clear();
    waiting_bytes = 0;
  };
  for (std::size_t number = 0; number < copies.size(); ++number) {
    const auto& [to, from] = copies[number];
    for (std::uint64_t done = 0; done < to.addresses.size && are_equal[number];
         done += bytes_compared_at_once) {
      const std::uint64_t size = std::min(bytes_compared_at_once, to.addresses.size - done);
      targets.push_back({{to.addresses.address + done, size}, to.device, to.holder});
      sources.push_back({{from.addresses.address + done, size}, from.device, from.holder});
      numbers.push_back(number);
      waiting_bytes += size;
      if (waiting_bytes >= bytes_compared_at_once) compare_waiting();
    }
  }
  compare_waiting();
  return are_equal;
}

}  // namespace medusa
