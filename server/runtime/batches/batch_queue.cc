#include "moed/server/runtime/batches/batch_queue.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <new>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/runtime/base/quota.h"

namespace moed::server {
namespace {

// About as long as a GPU takes for a batch that reads all of a layer's experts.
constexpr std::chrono::microseconds kLongestQueueSpin(500);
// With more calls in the queue, their threads make better use of the CPU than a spinning one does.
constexpr int kMostCallsForSpin = 8;
// Waking a thread takes the waker a few µs, so the calls of a batch wake each other as a tree.
constexpr size_t kWokenByEach = 8;

absl::Status CatchingFullHost(absl::FunctionRef<absl::Status()> steps) {
  try {
    return steps();
  } catch (const std::bad_alloc&) {
    return HostIsFull();
  }
}

}  // namespace

// A call in the queue. It lives on its thread's stack, which stays blocked while a batch uses it.
class BatchQueue::Waiter {
 public:
  enum class Signal : uint8_t { kNone, kDrive, kDone };

  Waiter(const Job& job, int position, OpCall& call)
      : job(job), position(position), call(call), options(call.CopyOptions()) {}

  void Send(Signal signal) {
    const std::lock_guard lock(mutex_);
    signal_ = signal;
    signalled_.notify_one();
  }

  bool signalled() const { return signal_ != Signal::kNone; }

  // Gives kNone when it is time to ask whether the client has left.
  Signal Receive() {
    std::unique_lock lock(mutex_);
    signalled_.wait_for(lock, kAbandonedInterval, [&] { return signalled(); });
    return signal_.exchange(Signal::kNone);
  }

  const Job& job;
  const int position;
  OpCall& call;
  const AnyOptions options;
  int64_t arrival = 0;  // the batches that had started by then
  bool queued = false;  // under the queue's mutex

  // Set before kDone.
  absl::Status status;
  absl::InlinedVector<Waiter*, kWokenByEach> to_wake;

 private:
  std::mutex mutex_;
  std::condition_variable signalled_;
  std::atomic<Signal> signal_ = Signal::kNone;  // changed under the mutex
};

BatchQueue::BatchQueue(const Options& options, RunOnLane run)
    : options_(options), run_(std::move(run)), layers_(options.layers) {
  waiting_layers_.reserve(options.layers);
}

absl::Status BatchQueue::Run(const Job& job, int position, OpCall& call) {
  using enum Waiter::Signal;
  Waiter self(job, position, call);
  job.clock.End(Stage::kDecode);
  MOED_RETURN_IF_ERROR(Enter(self));
  for (const Clock::time_point end = Clock::now() + kLongestQueueSpin;
       standby_ == &self && Clock::now() < end;) {
  }
  for (Waiter::Signal signal = self.Receive(); signal != kDone; signal = self.Receive()) {
    if (signal == kDrive) {
      Drive(self);
    } else if (job.abandoned() && Leave(self)) {
      return absl::CancelledError("the call ended while it waited for its layer's turn");
    }
  }
  for (Waiter* other : self.to_wake) other->Send(kDone);
  job.clock.End(Stage::kCopyOut);
  return self.status;
}

absl::Status BatchQueue::Enter(Waiter& self) {
  const std::lock_guard lock(mutex_);
  if (driving_ && static_cast<size_t>(use_.queued) >= options_.max_waiting) {
    return absl::ResourceExhaustedError(
        absl::StrCat("queue: ", use_.queued,
                     " calls wait for their layer's turn, and max_queue allows no more"));
  }
  layers_[self.position].push_back(&self);
  self.arrival = batches_;
  self.queued = true;
  ++use_.queued;
  const Clock::time_point now = Clock::now();
  returning_.CallCame(now);
  if (!returning_.WorthWaiting(now)) all_returned_.notify_one();
  if (!std::exchange(driving_, true)) {
    self.Send(Waiter::Signal::kDrive);
  } else if (options_.spins && use_.running + use_.queued <= kMostCallsForSpin) {
    standby_ = &self;
  }
  return absl::OkStatus();
}

bool BatchQueue::Leave(Waiter& self) {
  const std::lock_guard lock(mutex_);
  if (!self.queued || self.signalled()) return false;
  std::erase(layers_[self.position], &self);
  --use_.queued;
  if (standby_ == &self) standby_ = nullptr;
  return true;
}

// The batch need not have the driver's own call, which then goes on waiting.
void BatchQueue::Drive(Waiter& self) {
  Members members = TakeNextBatch();
  const Clock::time_point started = Clock::now();
  RunBatch(members, self, [&] { HandOver(self, members, started); });
  // The driver is awake already, so it goes first if it is a member.
  std::ranges::partition(members, [&](const Waiter* member) { return member == &self; });
  for (size_t i = 1; i < members.size(); ++i) {
    members[(i - 1) / kWokenByEach]->to_wake.push_back(members[i]);
  }
  members.front()->Send(Waiter::Signal::kDone);
}

BatchQueue::Members BatchQueue::TakeNextBatch() {
  std::unique_lock lock(mutex_);
  while (returning_.WorthWaiting(Clock::now())) all_returned_.wait_until(lock, returning_.due());
  waiting_layers_.clear();
  for (const std::vector<Waiter*>& layer : layers_) {
    if (layer.empty()) continue;
    waiting_layers_.push_back({layer.front()->position, batches_ - layer.front()->arrival});
  }
  std::vector<Waiter*>& layer = layers_[NextLayer(waiting_layers_, options_.layers)];
  const Waiter& first = *layer.front();
  Members members;
  int64_t room = options_.max_tokens;
  for (Waiter* waiter : layer) {
    if (TokensOf(waiter->call) > room || waiter->options != first.options ||
        !Batch::CanJoin(first.call, waiter->call)) {
      continue;
    }
    room -= TokensOf(waiter->call);
    members.push_back(waiter);
    waiter->queued = false;
    if (standby_ == waiter) standby_ = nullptr;
  }
  std::erase_if(layer, [](const Waiter* waiter) { return !waiter->queued; });
  ++batches_;
  use_.running = static_cast<int>(members.size());
  use_.queued -= use_.running;
  return members;
}

// Sets each member's status. It calls `done` once, as soon as it needs the device no longer.
void BatchQueue::RunBatch(std::span<Waiter* const> members, Waiter& self,
                          absl::FunctionRef<void()> done) {
  absl::InlinedVector<OpCall*, Batch::kMostTokens> calls;
  for (Waiter* member : members) calls.push_back(&member->call);
  // Only a call's own thread may ask whether its client has left.
  const auto abandoned = [&] {
    return members.size() == 1 && members.front() == &self && self.job.abandoned();
  };
  StageClock clock;
  const auto run = [&](Batch& batch, size_t count) {
    return CatchingFullHost([&] {
      return batch.Run([&](OpCall& call, AcceptOutputs accept_outputs) {
        return run_({abandoned, clock}, call, accept_outputs, count);
      });
    });
  };
  Batch batch(calls, options_.padded);
  absl::Status status = run(batch, calls.size());
  // A call may succeed where the batch had no room, and each gets an error that is its own.
  const bool retried = !status.ok() && !batch.IsPlain();
  for (size_t i = 0; retried && i < members.size(); ++i) {
    Batch alone({&calls[i], 1}, /*padded=*/false);
    members[i]->status = run(alone, 1);
  }
  done();
  if (status.ok()) {
    status = CatchingFullHost([&] {
      batch.Deliver();
      return absl::OkStatus();
    });
  }
  for (Waiter* member : members) {
    if (!retried) member->status = status;
    member->job.clock.Join(clock);
  }
}

void BatchQueue::HandOver(Waiter& self, const Members& served, Clock::time_point started) {
  int64_t tokens = 0;
  for (Waiter* member : served) tokens += TokensOf(member->call);
  // A batch that is half full has little to gain from more calls.
  const int awaited = 2 * tokens <= options_.max_tokens ? static_cast<int>(served.size()) : 0;
  const Clock::time_point now = Clock::now();
  const std::lock_guard lock(mutex_);
  returning_.BatchEnded(awaited, now - started, now);
  use_.running = 0;
  driving_ = use_.queued > 0;
  if (!driving_) return;
  Waiter* next = standby_ != nullptr ? standby_.load() : self.queued ? &self : nullptr;
  if (next == nullptr) {
    next = std::ranges::find_if(layers_, [](const auto& layer) { return !layer.empty(); })->front();
  }
  next->Send(Waiter::Signal::kDrive);
  standby_ = nullptr;
}

QueueUse BatchQueue::use() const {
  const std::lock_guard lock(mutex_);
  return use_;
}

}  // namespace moed::server
