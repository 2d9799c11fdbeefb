#include <pthread.h>

#include <cstdlib>
#include <memory>
#include <mutex>

#include "absl/strings/numbers.h"
#include "moed/kernels/core/op.h"
#include "moed/kernels/core/thread_pool.h"
#include "moed/python/native/devices.h"

namespace moed::python {
namespace {

struct Threads {
  int wanted = 0;
  std::mutex mutex;
  std::shared_ptr<ThreadPool> pool;  // started on first use; a running call keeps its own alive
};

Threads& ProcessThreads() {
  static Threads* threads = [] {
    // A forked child has none of its parent's threads, so it abandons their pool.
    pthread_atfork(nullptr, nullptr, [] { threads = new Threads{.wanted = threads->wanted}; });
    return new Threads;
  }();
  return *threads;
}

// torchrun and most schedulers share a node's CPUs out through this variable.
int DefaultThreads() {
  const char* text = std::getenv("OMP_NUM_THREADS");
  int threads = 0;
  return text != nullptr && absl::SimpleAtoi(text, &threads) && threads <= kMaxCpuThreads ? threads
                                                                                          : 0;
}

std::shared_ptr<ThreadPool> CurrentPool() {
  Threads& threads = ProcessThreads();
  const std::lock_guard lock(threads.mutex);
  if (!threads.pool) {
    threads.pool =
        std::make_shared<ThreadPool>(threads.wanted > 0 ? threads.wanted : DefaultThreads());
  }
  return threads.pool;
}

}  // namespace

absl::Status LaunchOnCpu(Context context, Launch launch) {
  const std::shared_ptr<ThreadPool> pool = CurrentPool();
  StatusWord word = 0;
  context.threads = pool.get();
  context.status = &word;
  const absl::Status status = launch(context);
  return status.ok() ? FaultStatus(word) : status;
}

int CpuThreads() { return CurrentPool()->threads(); }

void SetCpuThreads(int threads) {
  Threads& current = ProcessThreads();
  const std::lock_guard lock(current.mutex);
  current.wanted = threads;
  current.pool.reset();
}

}  // namespace moed::python
