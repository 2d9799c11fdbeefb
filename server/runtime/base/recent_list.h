#pragma once

#include <cstddef>
#include <list>
#include <unordered_map>
#include <utility>

namespace moed::server {

// The entries that were used most recently. An Entry has a `key`, which has a hash().
template <class Entry>
class RecentList {
 public:
  using Key = decltype(Entry::key);

  explicit RecentList(size_t capacity) : capacity_(capacity) {}

  // Counts as a use. Null if there is none.
  Entry* Find(const Key& key) {
    for (auto [it, end] = index_.equal_range(key.hash()); it != end; ++it) {
      if (it->second->key != key) continue;
      entries_.splice(entries_.begin(), entries_, it->second);
      return &entries_.front();
    }
    return nullptr;
  }

  // For a key that is not here. A full list drops the entry that was used longest ago.
  Entry& Add(Entry entry) {
    if (entries_.size() == capacity_) Erase(std::prev(entries_.end()));
    entries_.push_front(std::move(entry));
    index_.emplace(entries_.front().key.hash(), entries_.begin());
    return entries_.front();
  }

  // Says whether the key was here.
  bool Remove(const Key& key) {
    if (Find(key) == nullptr) return false;
    Erase(entries_.begin());
    return true;
  }

  void RemoveIf(const auto& unwanted) {
    for (auto it = entries_.begin(); it != entries_.end();) {
      it = unwanted(*it) ? Erase(it) : std::next(it);
    }
  }

  const std::list<Entry>& entries() const { return entries_; }

 private:
  using Position = typename std::list<Entry>::iterator;

  Position Erase(Position position) {
    auto it = index_.equal_range(position->key.hash()).first;
    while (it->second != position) ++it;
    index_.erase(it);
    return entries_.erase(position);
  }

  const size_t capacity_;
  std::list<Entry> entries_;  // with the most recently used first
  std::unordered_multimap<size_t, Position> index_;
};

}  // namespace moed::server
