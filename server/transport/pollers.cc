#include "moed/server/transport/pollers.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "moed/server/transport/raw_call.h"

namespace moed::server {
namespace {

// Large requests are read faster when more threads poll, so a thread that served one keeps polling
// for this long.
constexpr std::chrono::milliseconds kLinger(20);
// One thread alone reads about 40,000 small requests a second. More than two measured no faster.
constexpr int kPollersForCrowd = 2;
constexpr std::chrono::seconds kIdleLifetime(30);
// An exchange's messages do not wake a thread that waits on the queue. It wakes this often to see
// whether it should start spinning.
constexpr std::chrono::milliseconds kLongestWait(100);

}  // namespace

Pollers::Pollers(grpc_completion_queue* queue, size_t max_threads, Spinning& spinning,
                 Handler handler)
    : queue_(queue), max_threads_(max_threads), spinning_(spinning), handler_(std::move(handler)) {}

bool Pollers::Start() {
  const std::lock_guard lock(mutex_);
  return AddPoller();
}

Pollers::~Pollers() {
  grpc_completion_queue_shutdown(queue_);
  std::unique_lock lock(mutex_);
  stopping_ = true;
  while (!sleepers_.empty()) AddPoller();
  thread_ended_.wait(lock, [&] { return threads_.empty(); });
  if (last_ended_.joinable()) last_ended_.join();
}

void Pollers::Work(Threads::iterator self) {
  for (Last last = Last::kNothing;;) {
    const grpc_event event = Poll(last);
    last = event.type == GRPC_OP_COMPLETE ? Handle(event) : Last::kNothing;
    if (event.type == GRPC_QUEUE_SHUTDOWN) break;
    if (event.type == GRPC_QUEUE_TIMEOUT && !SleepWhileOthersPoll()) break;
  }
  std::unique_lock lock(mutex_);
  std::thread earlier = std::exchange(last_ended_, std::move(*self));
  threads_.erase(self);
  thread_ended_.notify_one();
  lock.unlock();
  if (earlier.joinable()) earlier.join();
}

grpc_event Pollers::Poll(Last last) {
  const auto next = [&](std::chrono::microseconds patience) {
    return grpc_completion_queue_next(queue_, DeadlineAfter(patience), nullptr);
  };
  if (last == Last::kLargeRequest) return next(kLinger);
  grpc_event event = next({});
  if (event.type != GRPC_QUEUE_TIMEOUT) return event;
  const Clock::time_point since = Clock::now();
  using enum Spinning::Role;
  const Spinning::Role own_role = last == Last::kNothing ? kStandby : kWarm;
  Clock::time_point next_recruit = since;
  spinning_.Until(crowded() ? kEager : own_role, [&] {
    if (!SpinningPays(last, since)) return true;
    // An exchange's messages never end this loop, and a recruit that finds no room to spin leaves.
    if (polling_ < WantedPollers() && Clock::now() >= next_recruit) {
      next_recruit = Clock::now() + Spinning::kAfterCall;
      Recruit();
    }
    // The calls' own threads need the CPUs. With 64 workers, yielding measured a tenth faster.
    if (spinning_.Busy()) std::this_thread::yield();
    event = next({});
    return event.type != GRPC_QUEUE_TIMEOUT;
  });
  if (event.type != GRPC_QUEUE_TIMEOUT || polling_ > 1) return event;
  return next(spinning_.ExpectsMessage(kLongestWait) ? Spinning::kAfterCall : kLongestWait);
}

bool Pollers::SpinningPays(Last last, Clock::time_point since) const {
  if (polling_ <= WantedPollers()) return spinning_.ExpectsMessage();
  // With a second poller running, the first need not wake a replacement each time that it takes a
  // call.
  if (polling_ == 2) return Clock::now() - Spinning::kAfterCall < last_handled_.load();
  return last != Last::kNothing && Clock::now() - Spinning::kAfterCall < since;
}

int Pollers::WantedPollers() const { return crowded() ? kPollersForCrowd : 1; }

void Pollers::Recruit() {
  const std::lock_guard lock(mutex_);
  if (!stopping_ && polling_ < WantedPollers()) AddPoller();
}

Pollers::Last Pollers::Handle(const grpc_event& event) {
  std::unique_lock lock(mutex_);
  const bool relieved = --polling_ > 0 || AddPoller();
  lock.unlock();
  ++handling_;
  const Last last = handler_(event, relieved);
  --handling_;
  last_handled_ = Clock::now();
  lock.lock();
  ++polling_;
  return last;
}

bool Pollers::SleepWhileOthersPoll() {
  std::unique_lock lock(mutex_);
  if (polling_ == 1 || stopping_) return true;
  --polling_;
  Sleeper sleeper;
  sleepers_.push_back(&sleeper);
  if (sleeper.woken.wait_for(lock, kIdleLifetime, [&] { return sleeper.needed; })) return true;
  sleepers_.remove(&sleeper);
  return false;
}

bool Pollers::AddPoller() {
  if (!sleepers_.empty()) {
    sleepers_.back()->needed = true;
    sleepers_.back()->woken.notify_one();
    sleepers_.pop_back();
  } else if (threads_.size() >= max_threads_ || !StartThread()) {
    return false;
  }
  ++polling_;
  return true;
}

bool Pollers::StartThread() {
  const auto place = threads_.emplace(threads_.end());
  try {
    *place = std::thread(&Pollers::Work, this, place);
    return true;
  } catch (const std::system_error&) {
    threads_.erase(place);
    return false;
  }
}

}  // namespace moed::server
