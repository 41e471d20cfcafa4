#include "capture/declaration_recorder.hpp"

#include "serialization/secrets.hpp"

namespace medusa {
namespace {

constexpr std::size_t longest_short_list = 32;

template <typename Key>
std::string first_name(const std::set<std::pair<Key, std::string>>& names, Key key) {
  const auto found = names.lower_bound({key, ""});
  return found != names.end() && found->first == key ? found->second : "";
}

}  // namespace

// A whole record follows once the changes amount to half of the list. So the archive grows in proportion to
// the changes, and a reader of any one list decodes little more than that list.
bool declaration_recorder::record_chain::choose_whole(std::size_t size) {
  changes_since_whole += changed_keys.size();
  if (last != chunk_id{} && size > longest_short_list && 2 * changes_since_whole < size) return false;
  changes_since_whole = 0;
  return true;
}

void declaration_recorder::update(const std::vector<range>& changed_memory) {
  update_names(changed_memory);
  update_events();
  update_config();
}

void declaration_recorder::update_config() {
  config_.changed_keys.merge(declared_.config.take_changed_keys());
  if (config_.is_up_to_date()) return;
  config_record record{.previous = config_.last};
  if (config_.choose_whole(declared_.config.all().size())) {
    record = declared_.effective_config();
  } else {
    for (const std::string& key : config_.changed_keys)
      record.entries.push_back({key, declared_.config.all().at(key)});
    record = without_secrets(std::move(record));
  }
  config_.last = put_record(chunks_, record);
  config_.changed_keys.clear();
}

// A name is listed only while it lies in an allocation whose address repeats.
void declaration_recorder::update_name(const std::string& name) {
  known_name& known = known_names_[name];
  names_by_address_.erase({known.addresses.address, name});
  names_by_allocation_.erase({known.allocation, name});
  known.addresses = declared_.buffers.all().at(name);
  const allocation* holder = baseline_.at(known.addresses.address);
  known.allocation = holder != nullptr && holder->repeats ? holder->record.address : 0;
  names_by_address_.emplace(known.addresses.address, name);
  if (known.allocation != 0) names_by_allocation_.emplace(known.allocation, name);
}

void declaration_recorder::update_names(const std::vector<range>& changed_memory) {
  names_.changed_keys.merge(declared_.buffers.take_changed_keys());
  for (const range& changed : changed_memory) {
    for (auto next = names_by_address_.lower_bound({changed.address, ""});
         next != names_by_address_.end() && next->first < changed.end(); ++next)
      names_.changed_keys.insert(next->second);
  }
  if (names_.is_up_to_date()) return;
  for (const std::string& name : names_.changed_keys) update_name(name);

  names_record record;
  if (names_.choose_whole(known_names_.size())) {
    for (const auto& [name, known] : known_names_) {
      if (known.allocation != 0) record.buffers.push_back({name, known.addresses});
    }
  } else {
    record.previous = names_.last;
    for (const std::string& name : names_.changed_keys) {
      const known_name& known = known_names_.at(name);
      record.buffers.push_back({name, known.allocation != 0 ? known.addresses : range{}});
    }
  }
  names_.last = put_record(chunks_, record);
  names_.changed_keys.clear();
}

void declaration_recorder::update_events() {
  for (const std::string& name : declared_.events.take_changed_keys()) {
    CUevent& event = events_[name];
    names_by_event_.erase({event, name});
    event = declared_.events.all().at(name);
    names_by_event_.emplace(event, name);
  }
}

std::string declaration_recorder::name_of_allocation(std::uint64_t address) const {
  return first_name(names_by_allocation_, address);
}

std::string declaration_recorder::name_of_event(CUevent event) const {
  return first_name(names_by_event_, event);
}

}  // namespace medusa
