#include "moed/server/runtime/buffers/stale_ranges.h"

#include <algorithm>
#include <utility>

namespace moed::server {
namespace {

// Clients choose the ranges, so their number is capped to bound the memory and time that they take.
constexpr size_t kMostStaleRanges = 256;

bool Overlap(StaleRanges::Range a, StaleRanges::Range b) {
  return std::max(a.begin, b.begin) < std::min(a.end, b.end);
}

}  // namespace

void StaleRanges::Add(const std::shared_ptr<Pipeline>& pipeline, Range range) {
  if (range.begin >= range.end) return;
  const std::lock_guard lock(mutex_);
  RemoveLocked(range, pipeline.get());
  if (entries_.size() >= kMostStaleRanges) {
    pipeline->lost_track = true;
    return;
  }
  entries_.push_back({pipeline, range});
  any_ = true;
}

void StaleRanges::Remove(Range range) {
  if (!any_) return;
  const std::lock_guard lock(mutex_);
  RemoveLocked(range, nullptr);
}

bool StaleRanges::Overlaps(const Pipeline& pipeline, Range range) const {
  if (!any_) return false;
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return Overlap(entry.range, range) && entry.pipeline.lock().get() == &pipeline;
  });
}

void StaleRanges::RemoveLocked(Range range, const Pipeline* only_of) {
  std::vector<Entry> kept;
  for (const Entry& entry : entries_) {
    const std::shared_ptr<Pipeline> pipeline = entry.pipeline.lock();
    if (pipeline == nullptr) continue;
    const Range before{entry.range.begin, range.begin};
    const Range after{range.end, entry.range.end};
    const bool splits = before.begin < before.end && after.begin < after.end;
    if (!Overlap(entry.range, range) || (only_of != nullptr && only_of != pipeline.get()) ||
        (splits && entries_.size() >= kMostStaleRanges)) {
      kept.push_back(entry);
      continue;
    }
    for (const Range& rest : {before, after}) {
      if (rest.begin < rest.end) kept.push_back({pipeline, rest});
    }
  }
  entries_ = std::move(kept);
  any_ = !entries_.empty();
}

}  // namespace moed::server
