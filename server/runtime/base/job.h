#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <string_view>

#include "absl/functional/function_ref.h"

namespace moed::server {

using Clock = std::chrono::steady_clock;

enum class Stage : uint8_t { kDecode, kQueue, kCopyIn, kCompute, kCopyOut, kEncode };
constexpr auto kStageNames = std::to_array<std::string_view>(
    {"decode", "queue", "copy_in", "compute", "copy_out", "encode"});

// Splits the time since it was made among a call's stages.
class StageClock {
 public:
  void End(Stage stage) {
    const Clock::time_point now = Clock::now();
    times_[static_cast<size_t>(stage)] += now - last_;
    last_ = now;
  }

  // For a call that has waited for `other` to start, and has then shared its stages.
  void Join(const StageClock& other) {
    times_[static_cast<size_t>(Stage::kQueue)] += other.start_ - last_;
    for (size_t stage = 0; stage < times_.size(); ++stage) times_[stage] += other.times_[stage];
    last_ = other.last_;
  }

  Clock::duration operator[](Stage stage) const { return times_[static_cast<size_t>(stage)]; }
  Clock::duration total() const { return last_ - start_; }

 private:
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_ = start_;
  std::array<Clock::duration, kStageNames.size()> times_{};
};

// gRPC cannot wake a handler when its client leaves, so a job that waits asks this often.
constexpr std::chrono::milliseconds kAbandonedInterval(20);

// What the runtime needs of any call that it gives a lane.
struct Job {
  // Whether the client has left. Asked of a job that has to wait, or runs long on the CPU.
  absl::FunctionRef<bool()> abandoned;
  StageClock& clock;
};

}  // namespace moed::server
