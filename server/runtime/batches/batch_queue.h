#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "moed/server/runtime/base/job.h"
#include "moed/server/runtime/batches/batch.h"
#include "moed/server/runtime/batches/layer_order.h"
#include "moed/server/runtime/batches/returning_callers.h"
#include "moed/server/runtime/lanes/lane_queue.h"

namespace moed::server {

// Runs one batch at a time, of the calls for one layer that came while the device was busy. It has
// no thread of its own. A call that finds the device idle runs at once, and its thread then hands
// the turn to a waiting one, which runs the next batch. Safe from any thread.
class BatchQueue {
 public:
  struct Options {
    int layers = 0;
    int max_tokens = 0;  // of a batch
    size_t max_waiting = 0;
    bool padded = false;  // as in Batch
    // Whether a waiting call may spin. A GPU would otherwise idle while the next thread wakes.
    bool spins = false;
  };
  // Runs an OpCall on behalf of that many calls.
  using RunOnLane = std::function<absl::Status(const Job&, OpCall&, AcceptOutputs, size_t calls)>;

  BatchQueue(const Options& options, RunOnLane run);

  // For a call that Batch::CanHold, with no more than max_tokens. `position` stands for the layer.
  absl::Status Run(const Job& job, int position, OpCall& call);
  QueueUse use() const;

 private:
  class Waiter;
  using Members = absl::InlinedVector<Waiter*, Batch::kMostTokens>;

  absl::Status Enter(Waiter& self);
  // False once the call is in a batch, or has been handed the turn.
  bool Leave(Waiter& self);
  void Drive(Waiter& self);
  Members TakeNextBatch();
  void RunBatch(std::span<Waiter* const> members, Waiter& self, absl::FunctionRef<void()> done);
  void HandOver(Waiter& self, const Members& served, Clock::time_point started);

  const Options options_;
  const RunOnLane run_;

  mutable std::mutex mutex_;
  std::vector<std::vector<Waiter*>> layers_;  // each in order of arrival
  std::vector<WaitingLayer> waiting_layers_;  // room for TakeNextBatch, which must not fail
  std::atomic<Waiter*> standby_ = nullptr;    // the one that spins; changed under the mutex
  bool driving_ = false;                      // whether some thread has the turn
  int64_t batches_ = 0;
  QueueUse use_;
  ReturningCallers returning_;
  std::condition_variable all_returned_;
};

}  // namespace moed::server
