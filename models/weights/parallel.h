#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/status.h"

namespace moed::internal {

// Calls work(task, scratch) for each task below `tasks`, and stops at the first error. Each thread
// has a Scratch of its own. These threads wait for a disk, so they are not the kernels' pool.
template <class Scratch, class Work>
absl::Status ForEachInParallel(size_t tasks, int threads, const Work& work) {
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  absl::Status first_error;
  const auto take_tasks = [&] {
    Scratch scratch;
    for (size_t task = next++; task < tasks; task = next++) {
      if (const absl::Status status = work(task, scratch); !status.ok()) {
        next = tasks;
        const std::scoped_lock lock(mutex);
        first_error.Update(status);
      }
    }
  };
  {
    std::vector<std::jthread> others;
    for (size_t i = 1; i < std::min<size_t>(std::max(threads, 1), tasks); ++i) {
      others.emplace_back(take_tasks);
    }
    take_tasks();
  }
  return first_error;
}

}  // namespace moed::internal
