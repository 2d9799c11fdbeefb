#include "moed/server/runtime/lanes/lane_queue.h"

#include "absl/strings/str_cat.h"
#include "moed/server/runtime/base/job.h"

namespace moed::server {

void LaneQueue::Add(Lane& lane) {
  const std::lock_guard lock(mutex_);
  ++lanes_;
  idle_.push_back(&lane);
}

absl::StatusOr<LaneQueue::Lease> LaneQueue::Acquire(absl::FunctionRef<bool()> abandoned) {
  std::unique_lock lock(mutex_);
  if (!idle_.empty()) {
    Lane* const lane = idle_.back();
    idle_.pop_back();
    return Lease(lane, GiveBack{this});
  }
  if (waiters_.size() >= max_waiting_) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "queue: all ", lanes_, " lanes are busy and max_queue (", max_waiting_, ") calls wait"));
  }
  Waiter waiter;
  waiters_.push_back(&waiter);
  while (true) {
    const bool served =
        waiter.served.wait_for(lock, kAbandonedInterval, [&] { return waiter.lane != nullptr; });
    lock.unlock();
    if (abandoned()) break;
    if (served) return Lease(waiter.lane, GiveBack{this});
    lock.lock();
  }
  lock.lock();
  waiters_.remove(&waiter);
  lock.unlock();
  if (waiter.lane != nullptr) Release(waiter.lane);
  return absl::CancelledError("the call ended while it waited for a lane");
}

void LaneQueue::Release(Lane* lane) {
  const std::lock_guard lock(mutex_);
  if (waiters_.empty()) {
    idle_.push_back(lane);
    return;
  }
  waiters_.front()->lane = lane;
  waiters_.front()->served.notify_one();
  waiters_.pop_front();
}

QueueUse LaneQueue::use() const {
  const std::lock_guard lock(mutex_);
  return {.running = static_cast<int>(lanes_ - idle_.size()),
          .queued = static_cast<int>(waiters_.size())};
}

}  // namespace moed::server
