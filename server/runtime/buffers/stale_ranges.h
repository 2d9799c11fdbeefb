// On an exchange, a client sends a call before it knows whether the previous one worked. These
// classes keep such a call from reading what a failed one should have written.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

namespace moed::server {

// The calls of one exchange. Only that exchange's thread uses it.
struct Pipeline {
  // Set when a call has failed whose outputs are not known, so that any buffer may be stale.
  bool lost_track = false;
};

// The bytes of one buffer that failed calls have left unwritten. Safe from any thread.
class StaleRanges {
 public:
  struct Range {
    uint64_t begin;
    uint64_t end;
  };

  // Marks the range as stale, only for that pipeline's later calls and only while the pipeline
  // lives.
  void Add(const std::shared_ptr<Pipeline>& pipeline, Range range);
  // After any call has written these bytes.
  void Remove(Range range);
  bool Overlaps(const Pipeline& pipeline, Range range) const;

 private:
  struct Entry {
    std::weak_ptr<Pipeline> pipeline;
    Range range;
  };

  void RemoveLocked(Range range, const Pipeline* only_of);

  mutable std::mutex mutex_;
  std::vector<Entry> entries_;
  std::atomic<bool> any_ = false;  // spares the usual call the mutex
};

}  // namespace moed::server
