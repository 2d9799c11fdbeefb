#pragma once

#include <functional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace moed::bench {

// What one client does again and again: a call, or the calls of one layer.
using Step = std::function<absl::Status()>;

struct Samples {
  std::vector<double> microseconds;
  double seconds = 0;

  double Percentile(double percent);
  double PerSecond() const { return microseconds.size() / seconds; }
};

// Adds the times of at least one step, with a thread for each client. With a `rate` of 0, each
// starts a step when its last has ended. Otherwise steps fall due at random, that many a second,
// and are timed from then, so that a slow answer also counts against the steps that it delays.
absl::Status Measure(const std::vector<Step>& clients, int rate, absl::Duration time,
                     Samples& samples);

}  // namespace moed::bench
