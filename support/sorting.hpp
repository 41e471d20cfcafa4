#pragma once

#include <map>
#include <utility>
#include <vector>

namespace medusa {

// Sorts by `key_of`, which is called once for each item. Items with equal keys keep their order.
template <typename Item, typename KeyOf>
void sort_by_key(std::vector<Item>& items, KeyOf key_of) {
  std::multimap<decltype(key_of(items.front())), Item> sorted;
  for (Item& item : items) {
    auto key = key_of(item);
    sorted.emplace(std::move(key), std::move(item));
  }
  items.clear();
  for (auto& [key, item] : sorted) items.push_back(std::move(item));
}

}  // namespace medusa
