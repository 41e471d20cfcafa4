#include "restore/stages/declaration_checks.hpp"

#include <algorithm>
#include <map>

#include "restore/reporting/wording.hpp"
#include "serialization/archive.hpp"
#include "serialization/secrets.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

std::vector<config_change> changes_between(const config_record& recorded, const config_record& config) {
  std::map<std::string, config_change> by_key;
  for (const auto& [key, value] : recorded.entries) by_key[key] = {key, value, std::nullopt};
  for (const auto& [key, value] : config.entries) by_key.try_emplace(key, key).first->second.now = value;
  std::vector<config_change> changes;
  for (auto& [key, one] : by_key) {
    if (one.was != one.now) changes.push_back(std::move(one));
  }
  return changes;
}

// A value that may be a secret is kept only as a digest, which would tell the user nothing.
std::string difference_text(const config_change& change) {
  const auto is_hidden = [](const std::optional<std::string>& value) {
    return value && value->starts_with("digest ");
  };
  if (is_hidden(change.was) && is_hidden(change.now)) return "has another value than at capture";
  const auto text = [&](const std::optional<std::string>& value) -> std::string {
    return !value ? "not given" : is_hidden(value) ? "a hidden value" : in_quotes(*value);
  };
  return fmt::format("was {} at capture, and is now {}", text(change.was), text(change.now));
}

// The keys are the arguments' numbers. The flag before a changed value says more than its number.
[[noreturn]] void miss_arguments(const config_record& config, const std::vector<config_change>& changes) {
  const config_change& first = *std::ranges::min_element(
      changes, {}, [](const config_change& one) { return std::pair(one.key.size(), one.key); });
  const auto own = std::ranges::find(config.entries, first.key, &config_entry::key);
  std::string flag;
  if (first.was && first.now && !first.now->starts_with('-') && own != config.entries.begin()) {
    const std::string& before = std::prev(own)->value;
    if (before.starts_with('-') && before.find('=') == std::string::npos)
      flag = ", after " + printable(before) + ',';
  }
  missed(reason::config_changed,
         "argument {}{} {}; a program that sets no config must get the same arguments", first.key, flag,
         difference_text(first));
}

void check_whole_config(const config_record& config, const config_record& recorded) {
  if (config.from_arguments != recorded.from_arguments) {
    missed(reason::config_changed, "the program set {} config at capture, and {} now",
           recorded.from_arguments ? "no" : "a", config.from_arguments ? "none" : "one");
  }
  if (config.entries == recorded.entries) return;
  const std::vector<config_change> changes = changes_between(recorded, config);
  if (changes.empty()) throw damaged_archive("its config is out of order");
  if (config.from_arguments) miss_arguments(config, changes);
  const config_change& first = changes.front();
  throw reworded(
      {reason::config_changed, fmt::format("config {} {}", in_quotes(first.key), difference_text(first))},
      changes);
}

void check_whole_names(const declared_values<range>& buffers, const names_record& recorded) {
  for (const auto& [name, was] : recorded.buffers) {
    const range* is = buffers.find(name);
    if (is == nullptr)
      missed(reason::name_changed, "buffer {} has not been named in this start", in_quotes(name));
    if (*is != was) {
      missed(reason::name_changed, "buffer {} was {} at {:#x}, and is now {} at {:#x}", in_quotes(name),
             count_text(was.size, "byte"), was.address, count_text(is->size, "byte"), is->address);
    }
  }
}

// Returns true if the changes alone show that the lists still match. `chain` holds the archive's records
// since the last match, and `changed_keys` the keys that the program has changed since.
template <typename Record, typename Entry>
bool changes_match(const std::vector<Record>& chain, std::vector<Entry> Record::* entries,
                   std::set<std::string> changed_keys, auto entry_matches) {
  if (!chain.empty() && chain.front().previous == chunk_id{}) return false;
  for (const Record& changes : chain) {
    for (const Entry& entry : changes.*entries) {
      const auto& [key, value] = entry;
      if (entry_matches(key, value)) {
        changed_keys.erase(key);
      } else {
        changed_keys.insert(key);  // a later record may change it again
      }
    }
  }
  return changed_keys.empty();
}

template <typename Record>
bool is_one_whole_record(const std::vector<Record>& chain) {
  return chain.size() == 1 && chain.front().previous == chunk_id{};
}

}  // namespace

void declaration_checker::check_config(const chunk_source& chunks, const chunk_id& recorded) {
  std::set<std::string> changed_keys = declared_.config.take_changed_keys();
  if (recorded == config_ && changed_keys.empty()) return;
  const auto chain = get_config_chain(chunks, recorded, [&](const chunk_id& id) { return id == config_; });
  const auto matches = [&](const std::string& key, const std::string& value) {
    const std::string* own = declared_.config.find(key);
    return own != nullptr && without_secrets({.entries = {{key, *own}}}).entries.front().value == value;
  };
  if (!changes_match(chain, &config_record::entries, std::move(changed_keys), matches)) {
    config_.reset();
    check_whole_config(
        declared_.effective_config(),
        without_secrets(is_one_whole_record(chain) ? chain.front() : get_config(chunks, recorded)));
  }
  config_ = recorded;
}

void declaration_checker::check_names(const chunk_source& chunks, const chunk_id& recorded) {
  std::set<std::string> changed_keys = declared_.buffers.take_changed_keys();
  if (recorded == names_ && changed_keys.empty()) return;
  const auto chain = get_names_chain(chunks, recorded, [&](const chunk_id& id) { return id == names_; });
  // A name that is off the list may be anywhere.
  const auto matches = [&](const std::string& name, range addresses) {
    const range* own = declared_.buffers.find(name);
    return addresses.address == 0 || (own != nullptr && *own == addresses);
  };
  if (!changes_match(chain, &names_record::buffers, std::move(changed_keys), matches)) {
    names_.reset();
    check_whole_names(declared_.buffers,
                      is_one_whole_record(chain) ? chain.front() : get_names(chunks, recorded));
  }
  names_ = recorded;
}

}  // namespace medusa
