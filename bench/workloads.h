#pragma once

#include <span>

#include "moed/bench/stopwatch.h"

namespace moed::bench {

struct Workload {
  const char* name;
  Timing (*time)(Stopwatch& stopwatch, Batch& batch, const Case& spec);
  int hidden_multiple = 1;  // the models that it can run on
};

std::span<const Workload> Workloads();

}  // namespace moed::bench
