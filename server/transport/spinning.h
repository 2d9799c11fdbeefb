#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "moed/server/runtime/base/job.h"

namespace moed::server {

// Waking a thread costs more than a small call does, and so do cold caches. So while messages keep
// coming, a few threads wait for the next without sleeping, and the one that served the last is
// the likeliest to get it. Safe from any thread.
class Spinning {
 public:
  static constexpr std::chrono::milliseconds kAfterCall{1};
  static constexpr std::chrono::milliseconds kDuringCall{5};

  enum class Role : uint8_t {
    kEager,    // never gives way
    kWarm,     // has just served a call
    kStandby,  // has not
  };

  // Nobody spins while `calls_on_all_cpus` is positive, since that would hold up a kernel's thread.
  Spinning(int threads, const std::atomic<int>& calls_on_all_cpus)
      : free_(threads), enabled_(threads > 0), calls_on_all_cpus_(calls_on_all_cpus) {}

  // Repeats `done` until it is true, unless enough threads are spinning already or kernels need the
  // CPUs.
  void Until(Role role, const auto& done) {
    if (--free_ >= 0) {
      const void* const self = &role;
      if (role != Role::kStandby) {
        favourite_takes_calls_ = role == Role::kWarm;
        favourite_ = self;
      }
      while (calls_on_all_cpus_ == 0 && !done()) {
        if (role != Role::kEager) GiveWay(self);
      }
      const void* expected = self;
      favourite_.compare_exchange_strong(expected, nullptr);
    }
    ++free_;
  }

  void CallBegins() {
    const Clock::time_point soon = Clock::now() + kDuringCall;
    expected_by_ = soon;
    if (++calls_ >= kCallsOfBusyServer) busy_until_ = soon;
  }
  void CallEnds() {
    --calls_;
    expected_by_ = Clock::now() + kAfterCall;
  }

  // Whether many calls have lately been served at once. Their threads then need the CPUs, so only
  // the pollers spin.
  bool Busy() const { return Clock::now() < busy_until_.load(); }
  // Whether a message is expected now, or was expected at most `ago` before. Always false when
  // spinning is off.
  bool ExpectsMessage(Clock::duration ago = {}) const {
    return enabled_ && Clock::now() - ago < expected_by_.load();
  }

 private:
  static constexpr int kCallsOfBusyServer = 6;

  void GiveWay(const void* self) const {
    // An exchange's thread reads the sockets but cannot take a new call. So others pause for it
    // only as long as waking a thread would take, which bounds a new call's delay.
    constexpr std::chrono::microseconds kBesideExchange(50);
    const Clock::time_point end =
        Clock::now() + (favourite_takes_calls_ ? kAfterCall : kBesideExchange);
    const void* const favourite = favourite_;
    if (favourite == self || favourite == nullptr) return;
    while (favourite_ == favourite && Clock::now() < end) {
    }
  }

  std::atomic<int> free_;
  const bool enabled_;
  const std::atomic<int>& calls_on_all_cpus_;
  std::atomic<const void*> favourite_ = nullptr;
  std::atomic<bool> favourite_takes_calls_ = false;
  std::atomic<Clock::time_point> expected_by_ = Clock::time_point::min();
  std::atomic<Clock::time_point> busy_until_ = Clock::time_point::min();
  std::atomic<int> calls_ = 0;
};

}  // namespace moed::server
