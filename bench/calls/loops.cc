#include "moed/bench/calls/loops.h"

#include <sys/prctl.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <latch>
#include <mutex>
#include <optional>
#include <random>
#include <thread>

namespace moed::bench {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Says when the next step starts, until the time is up.
class Schedule {
 public:
  Schedule(int rate, absl::Duration time)
      : rate_(rate), end_(start_ + absl::ToChronoNanoseconds(std::min(time, absl::Hours(24)))) {}

  std::optional<Clock::time_point> Next() {
    const Clock::time_point now = Clock::now();
    if (now >= end_) return std::nullopt;
    if (rate_ == 0) return now;
    const Clock::time_point due = NextArrival();
    if (due >= end_) return std::nullopt;
    std::this_thread::sleep_until(due);
    return due;
  }

  double Elapsed() const { return Seconds(std::max(Clock::now(), end_) - start_).count(); }

 private:
  Clock::time_point NextArrival() {
    const std::lock_guard lock(mutex_);
    const Seconds gap(std::exponential_distribution<double>(rate_)(random_));
    return arrival_ += std::chrono::duration_cast<Clock::duration>(gap);
  }

  const int rate_;
  const Clock::time_point start_ = Clock::now();
  const Clock::time_point end_;
  std::mutex mutex_;
  std::minstd_rand random_{std::random_device()()};
  Clock::time_point arrival_ = start_;
};

absl::Status TimeStep(const Step& step, Clock::time_point start, std::vector<double>& times) {
  absl::Status status = step();
  times.push_back(1e6 * Seconds(Clock::now() - start).count());
  return status;
}

}  // namespace

double Samples::Percentile(double percent) {
  const auto rank = static_cast<size_t>(std::ceil(percent / 100 * microseconds.size()));
  const auto nth = microseconds.begin() + (std::max<size_t>(rank, 1) - 1);
  std::ranges::nth_element(microseconds, nth);
  return *nth;
}

absl::Status Measure(const std::vector<Step>& clients, int rate, absl::Duration time,
                     Samples& samples) {
  std::optional<Schedule> schedule;
  std::latch started(1);
  std::mutex mutex;
  absl::Status first_failure;
  const auto loop = [&](const Step& step, bool must_step) {
    prctl(PR_SET_TIMERSLACK, 1UL);  // the default wakes a sleeper up to 50 µs late
    std::vector<double> times;
    absl::Status status;
    started.wait();
    while (status.ok()) {
      const std::optional<Clock::time_point> start = schedule->Next();
      if (!start.has_value() && (!must_step || !times.empty())) break;
      status = TimeStep(step, start.has_value() ? *start : Clock::now(), times);
    }
    const std::lock_guard lock(mutex);
    first_failure.Update(status);
    samples.microseconds.insert(samples.microseconds.end(), times.begin(), times.end());
  };
  {
    std::vector<std::jthread> others;
    for (size_t i = 1; i < clients.size(); ++i) {
      others.emplace_back(loop, std::cref(clients[i]), /*must_step=*/false);
    }
    schedule.emplace(rate, time);
    started.count_down();
    loop(clients.front(), /*must_step=*/true);
  }
  samples.seconds += schedule->Elapsed();
  return first_failure;
}

}  // namespace moed::bench
