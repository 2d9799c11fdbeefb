#include "moed/client/cpp/transport/task_pool.h"

#include <atomic>
#include <latch>
#include <memory>
#include <utility>

namespace moed::transport {

TaskPool::~TaskPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void TaskPool::Post(std::function<void()> task, absl::Duration delay) {
  {
    const std::lock_guard lock(mutex_);
    if (stopping_) return;
    tasks_.emplace(Clock::now() + absl::ToChronoNanoseconds(delay), std::move(task));
    if (busy_ + tasks_.size() > threads_.size() && threads_.size() < max_threads_) {
      threads_.emplace_back(&TaskPool::Serve, this);
    }
  }
  changed_.notify_one();
}

void TaskPool::ForEach(int count, absl::FunctionRef<void(int)> work) {
  // Shared, because a helper may start only after the caller has done everything and left.
  struct Progress {
    explicit Progress(int count) : left(count) {}
    std::atomic<int> next = 0;
    std::latch left;
  };
  const auto help = [progress = std::make_shared<Progress>(count), count, work](bool wait = false) {
    for (int i = progress->next++; i < count; i = progress->next++) {
      work(i);
      progress->left.count_down();
    }
    if (wait) progress->left.wait();
  };
  for (int i = 1; i < count; ++i) Post(help);
  help(/*wait=*/true);
}

void TaskPool::Serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    const Clock::time_point due = tasks_.empty() ? Clock::time_point::max() : tasks_.begin()->first;
    if (due <= Clock::now()) {
      ++busy_;
      {
        const auto task = tasks_.extract(tasks_.begin());
        lock.unlock();
        task.mapped()();
      }
      lock.lock();
      --busy_;
    } else if (stopping_) {
      return;
    } else {
      changed_.wait_until(lock, due);
    }
  }
}

}  // namespace moed::transport
