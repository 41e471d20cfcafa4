#include "capture/stage_setting.hpp"

#include <set>

namespace medusa {

stage_setting::stage_setting(const declarations& declared, std::shared_ptr<const memory_snapshot> live,
                             chunk_sink& chunks)
    : declared_version(declared.version), memory(std::move(live)) {
  names_record record;
  for (const auto& [name, addresses] : declared.buffers) {
    const allocation* holder = memory->at(addresses.address);
    if (holder == nullptr || !holder->repeats) continue;
    record.buffers.push_back({name, addresses});
    name_of.try_emplace(holder->record.address, name);
  }
  names = put_record(chunks, record);

  std::map<size_class, std::set<std::thread::id>> threads;
  for (const allocation& one : memory->all) threads[one.record.key.group].insert(one.thread);
  for (const auto& [group, allocators] : threads) {
    if (allocators.size() > 1) racing[group] = allocators.size();
  }
}

}  // namespace medusa
