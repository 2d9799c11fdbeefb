#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

namespace moed::transport {

// Threads for tasks that may block. Each is started when a task finds no idle one.
class TaskPool {
 public:
  explicit TaskPool(size_t max_threads) : max_threads_(max_threads) {}
  // Runs the tasks that are due, and drops the others.
  ~TaskPool();

  void Post(std::function<void()> task, absl::Duration delay = absl::ZeroDuration());

  // Calls work(0) to work(count - 1), and returns when all are done. The caller takes those that no
  // thread is free for, so a task may call this too.
  void ForEach(int count, absl::FunctionRef<void(int)> work);

 private:
  using Clock = std::chrono::steady_clock;

  void Serve();

  const size_t max_threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<Clock::time_point, std::function<void()>> tasks_;
  size_t busy_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace moed::transport
