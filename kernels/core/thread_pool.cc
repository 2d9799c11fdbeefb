#include "moed/kernels/core/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "moed/kernels/core/cgroups.h"
#include "moed/kernels/core/interruption.h"

namespace moed {
namespace {

int CpusInAffinityMask() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) return CPU_COUNT(&mask);
  return static_cast<int>(std::thread::hardware_concurrency());
}

// A layer is several jobs in a row, and waking a sleeping thread takes longer than the gap between
// them. So a thread that would wait first spins for this long.
constexpr std::chrono::microseconds kSpinTime{60};

template <class Condition>
bool SpinUntil(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
#ifdef __SSE2__
    __builtin_ia32_pause();
#endif
  }
  return true;
}

// All workers want the mutex at the same moment, and each holds it very briefly.
void LockEagerly(std::unique_lock<std::mutex>& lock) {
  if (!SpinUntil([&] { return lock.try_lock(); })) lock.lock();
}

}  // namespace

// A container sees all of its node's CPUs, and is throttled if it keeps more than its quota busy.
int internal::UsableCpus() {
  return std::max(std::min(CpusInAffinityMask(), CpuQuota().value_or(INT32_MAX)), 1);
}

// One call of Run. It lives on its caller's stack.
struct PoolJob {
  // A task that throws, as when memory runs out, ends the job. Its caller throws in its place.
  void TakeTasks() {
    try {
      for (int64_t task = next++; task < tasks; task = next++) {
        internal::Interruption::ThrowIfWanted();
        work(task);
      }
    } catch (...) {
      next = tasks;
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }

  int64_t tasks;
  absl::FunctionRef<void(int64_t)> work;
  std::atomic<int64_t> next = 0;
  // Workers that hold a pointer to this job. It changes only under the pool's mutex.
  std::atomic<int> helpers = 0;
  std::condition_variable helper_left;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
};

// A caller works on its own job and waits only for tasks that a worker has begun, so a busy or slow
// pool never holds it up.
class ThreadPool::Workers {
 public:
  explicit Workers(int count) {
    threads_.reserve(count);
    for (int i = 0; i < count; ++i) threads_.emplace_back([this] { Serve(); });
  }

  ~Workers() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    job_posted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  int count() const { return static_cast<int>(threads_.size()); }

  void Run(PoolJob& job) {
    std::unique_lock lock(mutex_, std::defer_lock);
    LockEagerly(lock);
    open_jobs_.push_back(&job);
    ++jobs_posted_;
    lock.unlock();
    job_posted_.notify_one();
    job.TakeTasks();
    SpinUntil([&] { return job.helpers == 0; });
    LockEagerly(lock);
    std::erase(open_jobs_, &job);
    job.helper_left.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  void Serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      if (open_jobs_.empty()) SpinForJob(lock);
      job_posted_.wait(lock, [&] { return stopping_ || !open_jobs_.empty(); });
      if (stopping_) return;
      PoolJob* job = *std::ranges::min_element(
          open_jobs_, {}, [](const PoolJob* open) { return open->helpers.load(); });
      ++job->helpers;
      lock.unlock();
      WakeOthers(*job);
      job->TakeTasks();
      LockEagerly(lock);
      std::erase(open_jobs_, job);
      if (--job->helpers == 0) job->helper_left.notify_one();
    }
  }

  void SpinForJob(std::unique_lock<std::mutex>& lock) {
    const uint64_t seen = jobs_posted_;
    lock.unlock();
    SpinUntil([&] { return jobs_posted_ != seen; });
    LockEagerly(lock);
  }

  // Workers wake each other as a tree, so the caller pays for one wake-up however many it needs.
  void WakeOthers(const PoolJob& job) {
    const int64_t spare_tasks = job.tasks - job.next - 1;
    for (int64_t i = 0; i < std::min<int64_t>(spare_tasks, 2); ++i) job_posted_.notify_one();
  }

  std::mutex mutex_;
  std::condition_variable job_posted_;
  std::vector<PoolJob*> open_jobs_;
  std::atomic<uint64_t> jobs_posted_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

ThreadPool::ThreadPool(int threads)
    : workers_(std::make_unique<Workers>((threads > 0 ? threads : internal::UsableCpus()) - 1)) {}

ThreadPool::~ThreadPool() = default;

int ThreadPool::threads() const { return workers_->count() + 1; }

void ThreadPool::Run(int64_t tasks, absl::FunctionRef<void(int64_t task)> work) {
  PoolJob job{tasks, work};
  if (tasks > 1 && workers_->count() > 0) {
    workers_->Run(job);
  } else {
    job.TakeTasks();
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace moed
