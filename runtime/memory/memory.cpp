#include "runtime/memory/memory.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "support/scope_exit.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

template <typename Map>
auto holder_of(Map& live, std::uint64_t address) {
  const auto next = live.upper_bound(address);
  return next != live.begin() && std::prev(next)->second.addresses().holds(address) ? std::prev(next)
                                                                                    : live.end();
}

std::vector<allocation> copies_after(const std::map<std::uint64_t, const allocation*>& by_serial,
                                     std::uint64_t serial) {
  const auto first = by_serial.upper_bound(serial);
  std::vector<allocation> found;
  found.reserve(std::distance(first, by_serial.end()));
  for (auto next = first; next != by_serial.end(); ++next) found.push_back(*next->second);
  return found;
}

}  // namespace

std::string describe(const allocation_record& record) {
  constexpr std::array kinds{"buffer", "pinned buffer", "address reservation", "imported buffer"};
  const char* kind = kinds.at(static_cast<std::size_t>(record.key.group.kind));
  const std::string where =
      fmt::format("{} at {:#x}", count_text(record.key.group.size, "byte"), record.address);
  if (record.name.empty()) return fmt::format("the {} of {}", kind, where);
  return fmt::format("{} {} ({})", kind, in_quotes(record.name), where);
}

void memory_manager::start(range addresses, const std::vector<placement>& placements) {
  const gpu& first = devices_.at(0);
  if (!first.has_virtual_memory) fail("{} does not support virtual memory management", first.model);
  address_plan plan(addresses, first.granule);
  plan.follow(placements);
  reserve_range(addresses);
  const std::lock_guard lock(backing_mutex_);
  extents_.set_fixed_range(addresses);
  plan_ = std::move(plan);
  serving_ = true;
}

range memory_manager::block_of(const allocation& one) const {
  const std::uint64_t granule = devices_.at(one.device).granule;
  return {one.base / granule * granule, round_up(one.record.key.group.size, granule)};
}

std::uint32_t memory_manager::take_slot(const size_class& group, std::optional<std::uint32_t> wanted) {
  slot_set& slots = slots_[group];
  const std::uint32_t slot = wanted.value_or(slots.vacant.empty() ? slots.end : *slots.vacant.begin());
  while (slots.end <= slot) slots.vacant.insert(slots.end++);
  if (slots.vacant.erase(slot) == 0) fail("a buffer of {} bytes is already in its place", group.size);
  return slot;
}

void memory_manager::vacate(const allocation_key& key) {
  slot_set& slots = slots_.at(key.group);
  slots.vacant.insert(key.slot);
  if (slots.vacant.size() == slots.end) slots_.erase(key.group);
}

void memory_manager::back(const allocation& fresh, const shared_block* imported) {
  if (fresh.kind() == memory_kind::reservation) return;
  const gpu& hardware = devices_.at(fresh.device);
  if (fresh.kind() == memory_kind::pinned) {
    if (!hardware.maps_host_pointers) fail("{} cannot use host addresses for pinned memory", hardware.model);
    const context_scope scope(devices_.context(fresh.device));
    pin_pages({fresh.base, plan_->span(fresh.record.key.group)});
    return;
  }
  if (hardware.granule != devices_.at(0).granule) fail("{} maps memory in another unit", hardware.model);
  blocks_.use(block_of(fresh), fresh.device, imported != nullptr ? &imported->memory : nullptr);
  peak_ = std::max(peak_, blocks_.held() + mapped_);
}

std::uint64_t memory_manager::add(allocation fresh, std::optional<std::uint32_t> slot,
                                  std::uint64_t alignment, const shared_block* imported) {
  const std::lock_guard lock(backing_mutex_);
  allocation_key& key = fresh.record.key;
  fresh.repeats &= serving_;
  if (!fresh.repeats && imported == nullptr) fail("the fixed range is no longer in use");
  if (!devices_.at(fresh.device).has_virtual_memory)
    fail("this GPU does not support virtual memory management");

  if (fresh.repeats) key.slot = take_slot(key.group, slot);
  scope_exit undo_slot([&] {
    if (fresh.repeats) vacate(key);
  });
  if (fresh.repeats) {
    fresh.base = plan_->take(key, alignment);
    if (fresh.base == 0) fail("the fixed range has no room for {}", size_text(key.group.size));
    if (retired_.contains(fresh.base)) throw placement_in_use(fresh.base);
  } else {
    CUdeviceptr anywhere = 0;
    MEDUSA_CUDA(cuMemAddressReserve, &anywhere, block_of(fresh).size, 0, 0, 0);
    fresh.base = anywhere;
  }
  scope_exit undo_address([&] {
    if (fresh.repeats) return plan_->give_back({key, fresh.base});
    MEDUSA_CLEAN(cuMemAddressFree, fresh.base, block_of(fresh).size);
  });

  const std::uint64_t address = fresh.base + (imported != nullptr ? imported->offset : 0);
  if (slot && address != fresh.record.address) fail("{} would be at {:#x}", describe(fresh.record), address);
  back(fresh, imported);
  undo_address.dismiss();
  undo_slot.dismiss();

  fresh.record.address = address;
  extents_.add({fresh.addresses(), fresh.kind(), fresh.device});
  const std::lock_guard listing(mutex_);
  fresh.serial = ++serials_;
  fresh.thread = std::this_thread::get_id();
  if (fresh.record.exported) exported_.insert(address);
  by_serial_.emplace(serials_, &live_.emplace(address, std::move(fresh)).first->second);
  return address;
}

std::uint64_t memory_manager::allocate(const allocation_request& request) {
  const bool is_on_device = request.kind == memory_kind::device || request.kind == memory_kind::imported;
  allocation fresh{.device = request.device, .repeats = request.repeats};
  fresh.record.key.group = {request.stage_id, request.kind, is_on_device ? request.device : 0, request.size};
  fresh.record.flags = request.flags;
  fresh.record.peer_rank = request.peer_rank;
  fresh.record.peer_address = request.peer_address;
  return add(std::move(fresh), std::nullopt, request.alignment, request.imported);
}

void memory_manager::recreate(const allocation_record& record, std::uint32_t device,
                              const shared_block* imported) {
  allocation fresh{.record = record, .device = device};
  fresh.record.scratch.clear();
  fresh.record.name.clear();
  add(std::move(fresh), record.key.slot, 0, imported);
}

std::optional<allocation> memory_manager::remove(std::uint64_t address) {
  const std::lock_guard lock(mutex_);
  auto removed = live_.extract(address);
  if (removed.empty()) return std::nullopt;
  const allocation& gone = removed.mapped();
  by_serial_.erase(gone.serial);
  exported_.erase(address);
  scratch_.remove(gone.addresses());
  new_scratch_.remove(gone.addresses());
  if (gone.serial <= serials_taken_) removed_.push_back(address);
  return std::move(removed.mapped());
}

void memory_manager::release(const allocation& removed, bool context_is_alive) {
  const allocation_key& key = removed.record.key;
  extents_.remove(removed.record.address);
  if (removed.kind() == memory_kind::pinned) {
    unpin_pages({removed.base, plan_->span(key.group)}, context_is_alive);
  } else if (removed.kind() != memory_kind::reservation) {
    blocks_.drop(block_of(removed).address);
  }
  if (removed.repeats) vacate(key);
  if (addresses().holds(removed.base)) {
    plan_->give_back({key, removed.base});
  } else {
    MEDUSA_CLEAN(cuMemAddressFree, removed.base, block_of(removed).size);
  }
}

bool memory_manager::wait_until_unused(const allocation& one) {
  if (one.kind() == memory_kind::reservation) return true;
  std::unique_lock lock(backing_mutex_);
  const std::set<CUdevice> readers = blocks_.readers_of(one.device);
  lock.unlock();
  // Pinned memory is visible to every GPU. The current context may be copying any buffer, with no peer
  // access.
  CUcontext current = current_context();
  if (current != nullptr && current != devices_.context_or_null(one.device) &&
      !captures_.synchronize(current))
    return false;
  for (std::uint32_t device = 0, count = devices_.count(); device < count; ++device) {
    const bool can_use = device == one.device || one.kind() == memory_kind::pinned ||
                         readers.contains(devices_.at(device).ordinal);
    if (can_use && devices_.has_context(device) && !captures_.synchronize(devices_.context(device)))
      return false;
  }
  return true;
}

void memory_manager::free(std::uint64_t address) {
  const std::optional<allocation> found = find(address);
  if (!found) throw driver_error("cuMemFree", CUDA_ERROR_INVALID_VALUE);
  if (wait_until_unused(*found)) return discard(address);
  {
    const std::lock_guard lock(backing_mutex_);
    extents_.remove(address);
    if (auto removed = remove(address)) deferred_.emplace(removed->serial, *removed);
  }
  if (wait_until_unused(*found)) free_deferred();  // the capture may have ended meanwhile
}

void memory_manager::discard(std::uint64_t address) {
  const std::optional<allocation> found = find(address);
  if (!found) return;
  std::optional<context_scope> scope;
  if (found->kind() == memory_kind::pinned) scope.emplace(devices_.context(found->device));
  const std::lock_guard lock(backing_mutex_);
  if (const auto removed = remove(address)) release(*removed, true);
}

void memory_manager::free_deferred() {
  std::unique_lock lock(backing_mutex_);
  const std::map<std::uint64_t, allocation> waiting = deferred_;
  lock.unlock();
  for (const auto& [serial, one] : waiting) {
    if (!wait_until_unused(one)) continue;
    const context_scope scope(devices_.context(one.device));
    const std::lock_guard relock(backing_mutex_);
    if (deferred_.erase(serial) != 0) release(one, true);
  }
}

void memory_manager::retire(std::uint64_t address) {
  const std::lock_guard lock(backing_mutex_);
  std::optional<allocation> removed = remove(address);
  if (!removed) throw driver_error("cuMemFreeAsync", CUDA_ERROR_INVALID_VALUE);
  if (std::exchange(removed->repeats, false)) vacate(removed->record.key);
  retired_.emplace(address, std::move(*removed));
}

void memory_manager::release_retired(std::uint64_t address) {
  const std::lock_guard lock(backing_mutex_);
  if (const auto retired = retired_.extract(address)) release(retired.mapped(), true);
}

bool memory_manager::is_retired(std::uint64_t address) const {
  const std::lock_guard lock(backing_mutex_);
  return retired_.contains(address);
}

// Reservations, like all that the program makes with the VMM calls, outlive a context.
void memory_manager::forget_context(std::uint32_t device) {
  const std::lock_guard lock(backing_mutex_);
  const auto is_lost = [&](const allocation& one) {
    return one.device == device && one.kind() != memory_kind::reservation;
  };
  for (const allocation& one : all()) {
    if (is_lost(one)) release(*remove(one.record.address), false);
  }
  for (const auto& [serial, one] : deferred_) {
    if (is_lost(one)) release(one, false);
  }
  std::erase_if(deferred_, [&](const auto& waiting) { return is_lost(waiting.second); });
  blocks_.forget_peers(device);
}

std::optional<allocation> memory_manager::find(std::uint64_t address) const {
  const std::lock_guard lock(mutex_);
  const auto found = holder_of(live_, address);
  return found == live_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<allocation> memory_manager::next_after(std::uint64_t address) const {
  const std::lock_guard lock(mutex_);
  const auto found = live_.upper_bound(address);
  return found == live_.end() ? std::nullopt : std::optional(found->second);
}

bool memory_manager::is_live(const allocation& one) const {
  const std::lock_guard lock(mutex_);
  return by_serial_.contains(one.serial);
}

std::vector<allocation> memory_manager::all() const {
  const std::lock_guard lock(mutex_);
  std::vector<allocation> found;
  found.reserve(live_.size());
  for (const auto& [address, one] : live_) found.push_back(one);
  return found;
}

std::vector<allocation> memory_manager::exported() const {
  const std::lock_guard lock(mutex_);
  std::vector<allocation> found;
  found.reserve(exported_.size());
  for (const std::uint64_t address : exported_) found.push_back(live_.at(address));
  return found;
}

std::vector<allocation> memory_manager::newer_than(std::uint64_t serial) const {
  const std::lock_guard lock(mutex_);
  return copies_after(by_serial_, serial);
}

allocation_changes memory_manager::take_changes() {
  const std::lock_guard lock(mutex_);
  return {std::exchange(removed_, {}), copies_after(by_serial_, std::exchange(serials_taken_, serials_)),
          serials_};
}

std::vector<placement> memory_manager::place_live() {
  const std::lock_guard backing(backing_mutex_);
  const std::lock_guard lock(mutex_);
  std::vector<placement> added;
  for (const allocation& one : copies_after(by_serial_, std::exchange(serials_placed_, serials_))) {
    if (one.repeats && plan_->place({one.record.key, one.base})) added.push_back({one.record.key, one.base});
  }
  return added;
}

void memory_manager::forget_placements() {
  const std::lock_guard lock(backing_mutex_);
  if (plan_) plan_->forget_placements();
  serials_placed_ = 0;
}

// Later allocations get the same keys, and must not get the same addresses with them.
void memory_manager::disown_live() {
  forget_placements();
  const std::lock_guard backing(backing_mutex_);
  const std::lock_guard lock(mutex_);
  for (auto& [address, one] : live_) {
    if (std::exchange(one.repeats, false)) vacate(one.record.key);
  }
}

void memory_manager::mark_scratch(range addresses) {
  const std::lock_guard lock(mutex_);
  for (const range& part : scratch_.outside(addresses)) new_scratch_.add(part);
  scratch_.add(addresses);
}

void memory_manager::unmark_scratch(range addresses) {
  const std::lock_guard lock(mutex_);
  scratch_.remove(addresses);
  new_scratch_.remove(addresses);
}

std::vector<range> memory_manager::take_new_scratch() {
  const std::lock_guard lock(mutex_);
  std::vector<range> parts;
  for (const range& marked : std::exchange(new_scratch_, {}).all()) {
    auto next = live_.upper_bound(marked.address);
    if (next != live_.begin()) --next;
    for (; next != live_.end() && next->first < marked.end(); ++next) {
      const std::uint64_t start = std::max(marked.address, next->first);
      const std::uint64_t end = std::min(marked.end(), next->second.addresses().end());
      if (start < end && next->second.repeats) parts.push_back({start, end - start});
    }
  }
  return parts;
}

std::vector<range> memory_manager::not_scratch(range addresses) const {
  const std::lock_guard lock(mutex_);
  return scratch_.outside(addresses);
}

void memory_manager::mark_exported(std::uint64_t address) {
  const std::lock_guard lock(mutex_);
  const auto found = holder_of(live_, address);
  if (found == live_.end()) return;
  found->second.record.exported = true;
  exported_.insert(found->first);
}

void memory_manager::set_sync_memops(std::uint64_t address, bool on) {
  const std::lock_guard lock(mutex_);
  if (const auto found = holder_of(live_, address); found != live_.end()) found->second.sync_memops = on;
}

shared_block memory_manager::share(std::uint64_t address, std::uint64_t serial) {
  const std::lock_guard backing(backing_mutex_);
  const std::optional<allocation> found = find(address);
  if (!found || found->record.address != address || !found->record.exported ||
      (serial != 0 && serial != found->serial)) {
    fail("no exported buffer is at {:#x}", address);
  }
  const range block = block_of(*found);
  return {blocks_.share(block.address), address - block.address, found->addresses().size};
}

void memory_manager::set_peer_access(CUdevice reader, std::uint32_t owner, bool allowed) {
  const std::lock_guard lock(backing_mutex_);
  blocks_.set_peer_access(reader, owner, allowed);
}

// Only the first copy by each GPU waits for other threads' allocations.
void memory_manager::allow_copies(std::uint64_t address, CUdevice copier) {
  const auto bit = static_cast<std::size_t>(copier);
  const bool has_bit = bit < allocation().copiers.size();
  if (const auto known = find(address); !known || (has_bit && known->copiers[bit])) return;
  const std::lock_guard backing(backing_mutex_);
  const std::optional<allocation> found = find(address);
  if (!found || !blocks_.allow_copies(block_of(*found).address, copier) || !has_bit) return;
  const std::lock_guard lock(mutex_);
  live_.at(found->record.address).copiers[bit] = true;
}

void memory_manager::count_mapped(std::int64_t bytes) {
  const std::lock_guard lock(backing_mutex_);
  mapped_ += bytes;
  peak_ = std::max(peak_, blocks_.held() + mapped_);
}

std::uint64_t memory_manager::held() const {
  const std::lock_guard lock(backing_mutex_);
  return blocks_.held() + mapped_;
}

std::uint64_t memory_manager::take_peak() {
  const std::lock_guard lock(backing_mutex_);
  return std::exchange(peak_, blocks_.held() + mapped_);
}

}  // namespace medusa
