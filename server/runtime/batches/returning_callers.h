#pragma once

#include <algorithm>
#include <chrono>

#include "moed/server/runtime/base/job.h"

namespace moed::server {

// Decides whether the next batch waits for the callers of the last one. They are always away just
// when it starts, so without a pause workers form two groups that each read all the weights. That
// keeps the device busy while callers take their time. But where they have lately come back in a
// small part of a batch's time, as they do beside a CPU, one group is faster.
//
// Any call counts as one that has come back, so a caller who is alone never waits.
class ReturningCallers {
 public:
  void BatchEnded(int calls, Clock::duration took, Clock::time_point now) {
    away_ = calls;
    due_ = now + std::min<Clock::duration>(took / 4, kLongestPause);
    chances_ = std::max(chances_ - 1, 0);
  }

  void CallCame(Clock::time_point now) {
    if (away_ == 1 && now < due_) chances_ = kChances;
    away_ = std::max(away_ - 1, 0);
  }

  bool WorthWaiting(Clock::time_point now) const { return chances_ > 0 && away_ > 0 && now < due_; }
  Clock::time_point due() const { return due_; }

 private:
  static constexpr std::chrono::milliseconds kLongestPause{10};
  static constexpr int kChances = 3;  // so it gives up after two pauses in vain

  int away_ = 0;
  int chances_ = 0;
  Clock::time_point due_;
};

}  // namespace moed::server
