#include "runtime/memory/memory_baseline.hpp"

#include "runtime/memory/ranked_set.hpp"

namespace medusa {
namespace {

struct group_members {
  ranked_set serials;                              // of the allocations whose addresses repeat
  std::map<std::thread::id, std::size_t> threads;  // how many allocations each has made
};

struct member {
  allocation known;
  group_members* group = nullptr;
};

}  // namespace

struct memory_baseline::state {
  memory_manager& memory;
  std::map<std::uint64_t, member> by_address;
  std::map<size_class, group_members> groups;
  std::uint64_t newest_serial = 0;

  void add(const allocation& one) {
    group_members& group = groups[one.record.key.group];
    if (one.repeats) group.serials.append(one.serial);
    ++group.threads[one.thread];
    by_address.emplace(one.record.address, member{one, &group});
  }

  range remove(std::uint64_t address) {
    const auto removed = by_address.extract(address);
    const auto& [one, group] = removed.mapped();
    group->serials.erase(one.serial);
    if (--group->threads.at(one.thread) == 0) group->threads.erase(one.thread);
    if (group->threads.empty()) groups.erase(one.record.key.group);
    return one.addresses();
  }
};

memory_baseline::memory_baseline(memory_manager& memory) : state_(new state{memory}) {}
memory_baseline::~memory_baseline() = default;

std::vector<range> memory_baseline::advance() {
  const allocation_changes changes = state_->memory.take_changes();
  std::vector<range> changed;
  changed.reserve(changes.removed.size() + changes.added.size());
  for (const std::uint64_t address : changes.removed) changed.push_back(state_->remove(address));
  for (const allocation& one : changes.added) {
    state_->add(one);
    changed.push_back(one.addresses());
  }
  state_->newest_serial = changes.newest_serial;
  return changed;
}

const allocation* memory_baseline::at(std::uint64_t address) const {
  const auto next = state_->by_address.upper_bound(address);
  if (next == state_->by_address.begin()) return nullptr;
  auto& [one, group] = std::prev(next)->second;
  if (!one.addresses().holds(address)) return nullptr;
  if (one.repeats) {
    one.record.order = group->serials.count_below(one.serial);
    one.record.siblings = group->serials.size();
  }
  return &one;
}

std::uint64_t memory_baseline::newest_serial() const { return state_->newest_serial; }

std::size_t memory_baseline::threads_of(const size_class& group) const {
  const auto found = state_->groups.find(group);
  return found == state_->groups.end() ? 0 : found->second.threads.size();
}

}  // namespace medusa
