#pragma once

#include <chrono>
#include <utility>

#include "absl/functional/function_ref.h"

namespace moed::internal {

// What an interrupted op throws. Its outputs are then partly written.
struct Interrupted {};

// While it lives, long CPU ops that this thread runs on a ThreadPool ask `wanted` between their
// tasks, and end early if it is true.
class Interruption {
 public:
  explicit Interruption(absl::FunctionRef<bool()> wanted) : wanted_(wanted) {}
  ~Interruption() { Current() = outer_; }
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;

  static void ThrowIfWanted() {
    Interruption* const self = Current();
    if (self == nullptr || Clock::now() < self->next_question_) return;
    self->next_question_ = Clock::now() + kInterval;
    if (self->wanted_()) throw Interrupted();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{10};

  static Interruption*& Current() {
    thread_local Interruption* current = nullptr;
    return current;
  }

  const absl::FunctionRef<bool()> wanted_;
  Interruption* const outer_ = std::exchange(Current(), this);
  Clock::time_point next_question_ = Clock::now() + kInterval;
};

}  // namespace moed::internal
