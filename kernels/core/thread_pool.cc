#include "moed/kernels/core/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "moed/kernels/core/cgroups.h"
#include "moed/kernels/core/cpu/scratch.h"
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

}  // namespace

// A container sees all of its node's CPUs, and is throttled if it keeps more than its quota busy.
int internal::UsableCpus() {
  return std::max(std::min(CpusInAffinityMask(), CpuQuota().value_or(INT32_MAX)), 1);
}

// One call of Run. It lives on its caller's stack.
struct PoolJob {
  // Whether there was one. A task that throws, as when memory runs out, ends the job, and its
  // caller throws in its place.
  bool TakeTask() {
    const int64_t task = next++;
    if (task >= tasks) return false;
    try {
      internal::Interruption::ThrowIfWanted();
      work(task);
    } catch (...) {
      next = tasks;
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    return true;
  }

  void TakeTasks() {
    while (TakeTask()) {
    }
  }

  int64_t tasks;
  absl::FunctionRef<void(int64_t)> work;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  alignas(internal::kCacheLine) std::atomic<int64_t> next = 0;
};

// A caller works on its own job and waits only for tasks that a worker has begun, so a busy or slow
// pool never holds it up. All workers come to a job at the same moment, and passing a mutex among
// them takes longer than a small job. So jobs are posted in slots, and only sleepers take the
// mutex.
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
    Slot* slot = Claim();
    for (; slot == nullptr; slot = Claim()) {
      if (!job.TakeTask()) return;
    }
    slot->job = &job;
    open_slots_ |= BitOf(*slot);
    ++jobs_posted_;
    Wake(1);
    job.TakeTasks();
    Close(*slot);
    AwaitHelpers(*slot);
    slot->claimed = false;
  }

 private:
  // A worker counts itself among the helpers before it checks that the slot is open, and the caller
  // closes the slot before it counts them. So no worker reads a job whose caller has returned.
  struct alignas(internal::kCacheLine) Slot {
    std::atomic<bool> claimed = false;
    std::atomic<bool> caller_sleeps = false;
    std::atomic<int> helpers = 0;
    PoolJob* job = nullptr;
    std::condition_variable helpers_left;
  };

  uint64_t BitOf(const Slot& slot) const { return uint64_t{1} << (&slot - slots_.data()); }
  bool IsOpen(const Slot& slot) const { return (open_slots_ & BitOf(slot)) != 0; }

  // Null if other callers have them all.
  Slot* Claim() {
    for (Slot& slot : slots_) {
      if (!slot.claimed && !slot.claimed.exchange(true)) return &slot;
    }
    return nullptr;
  }

  void Close(const Slot& slot) {
    if (IsOpen(slot)) open_slots_ &= ~BitOf(slot);
  }

  void AwaitHelpers(Slot& slot) {
    const auto all_left = [&] { return slot.helpers == 0; };
    if (SpinUntil(all_left)) return;
    std::unique_lock lock(mutex_);
    slot.caller_sleeps = true;
    slot.helpers_left.wait(lock, all_left);
    slot.caller_sleeps = false;
  }

  void Serve() {
    while (true) {
      const uint64_t seen = jobs_posted_;
      if (const uint64_t open = open_slots_; open != 0) {
        Help(LeastHelped(open));
      } else if (!SpinUntil([&] { return jobs_posted_ != seen; }) && !SleepUntilPosted(seen)) {
        return;
      }
    }
  }

  Slot& LeastHelped(uint64_t open) {
    Slot* least = &slots_[std::countr_zero(open)];
    for (open &= open - 1; open != 0; open &= open - 1) {
      Slot& slot = slots_[std::countr_zero(open)];
      if (slot.helpers < least->helpers) least = &slot;
    }
    return *least;
  }

  void Help(Slot& slot) {
    ++slot.helpers;
    if (IsOpen(slot)) {
      PoolJob& job = *slot.job;
      // Workers wake each other as a tree, so the caller pays for one wake-up however many it
      // needs.
      if (sleepers_ > 0) Wake(std::min<int64_t>(job.tasks - job.next - 1, 2));
      job.TakeTasks();
      Close(slot);
    }
    if (--slot.helpers == 0 && slot.caller_sleeps) {
      PassMutex();
      slot.helpers_left.notify_one();
    }
  }

  // False if the pool is stopping.
  bool SleepUntilPosted(uint64_t seen) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    job_posted_.wait(lock, [&] { return stopping_ || jobs_posted_ != seen; });
    --sleepers_;
    return !stopping_;
  }

  void Wake(int64_t workers) {
    if (workers <= 0 || sleepers_ == 0) return;
    PassMutex();
    for (int64_t i = 0; i < workers; ++i) job_posted_.notify_one();
  }

  // After this, a thread that has found a reason to sleep is asleep, and will not miss a signal.
  void PassMutex() { const std::lock_guard lock(mutex_); }

  std::array<Slot, 64> slots_;
  std::atomic<uint64_t> open_slots_ = 0;  // a bit for each whose job may have tasks left
  std::atomic<uint64_t> jobs_posted_ = 0;
  std::atomic<int> sleepers_ = 0;
  alignas(internal::kCacheLine) std::mutex mutex_;
  std::condition_variable job_posted_;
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
