#include "restore/stages/declaration_checks.hpp"

#include <algorithm>

#include "restore/reporting/miss.hpp"
#include "serialization/secrets.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

std::string value_text(const config_record& config, const std::string& key) {
  const auto found = std::ranges::find(config.entries, key, &config_entry::key);
  return found == config.entries.end() ? "not given" : in_quotes(found->value);
}

void check_whole_config(const config_record& config, const config_record& recorded) {
  if (config.from_arguments != recorded.from_arguments) {
    missed(reason::config_changed, "the program set {} config at capture, and {} now",
           recorded.from_arguments ? "no" : "a", config.from_arguments ? "none" : "one");
  }
  if (config.entries == recorded.entries) return;
  const auto [was, is] = std::ranges::mismatch(recorded.entries, config.entries);
  const bool was_first = is == config.entries.end() || (was != recorded.entries.end() && was->key <= is->key);
  const std::string& key = was_first ? was->key : is->key;
  if (config.from_arguments) {
    missed(reason::config_changed,
           "argument {} was {} at capture, and is now {}; a program that sets no config must get the same "
           "arguments",
           key, value_text(recorded, key), value_text(config, key));
  }
  missed(reason::config_changed, "config {} was {} at capture, and is now {}", in_quotes(key),
         value_text(recorded, key), value_text(config, key));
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
