#pragma once

#include <condition_variable>
#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace moed::server {

class Lane;

struct QueueUse {
  int running = 0;
  int queued = 0;
};

// Hands lanes to callers in the order in which they asked.
class LaneQueue {
 public:
  struct GiveBack {
    LaneQueue* queue;
    void operator()(Lane* lane) const { queue->Release(lane); }
  };
  using Lease = std::unique_ptr<Lane, GiveBack>;

  explicit LaneQueue(size_t max_waiting) : max_waiting_(max_waiting) {}

  void Add(Lane& lane);
  // Waits for a lane, unless the queue is full or `abandoned` comes true.
  absl::StatusOr<Lease> Acquire(absl::FunctionRef<bool()> abandoned);
  QueueUse use() const;

 private:
  struct Waiter {
    std::condition_variable served;
    Lane* lane = nullptr;
  };

  void Release(Lane* lane);

  const size_t max_waiting_;
  mutable std::mutex mutex_;
  size_t lanes_ = 0;
  std::vector<Lane*> idle_;  // a stack, so that a lone client keeps its graphs and caches
  std::list<Waiter*> waiters_;
};

}  // namespace moed::server
