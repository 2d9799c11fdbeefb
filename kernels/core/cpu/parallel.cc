#include "moed/kernels/core/cpu/parallel.h"

#include <algorithm>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "moed/kernels/core/cpu/nodes.h"

namespace moed::internal {
namespace {

constexpr int64_t kMinSharedCost = 512 << 10;
constexpr int64_t kMinTaskCost = 128 << 10;
constexpr int64_t kTasksPerThread = 16;  // enough to even out threads that start late or run slowly

// A host program may flush denormals (torch.set_flush_denormal, -ffast-math) on some threads only.
class IeeeArithmetic {
#ifdef __SSE__
 public:
  IeeeArithmetic() {
    if (Differs()) _mm_setcsr(kDefault);
  }
  ~IeeeArithmetic() {
    if (Differs()) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kDefault = _MM_MASK_MASK;

  bool Differs() const { return (saved_ & ~_MM_EXCEPT_MASK) != kDefault; }

  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace

int64_t TasksFor(const ThreadPool* threads, int64_t cost) {
  if (threads == nullptr || cost < kMinSharedCost || threads->threads() == 1) return 1;
  return std::min(cost / kMinTaskCost, threads->threads() * kTasksPerThread);
}

void ParallelFor(ThreadPool* threads, int items, int64_t cost_per_item,
                 absl::FunctionRef<void(int begin, int end)> work, std::vector<int64_t> node_ends) {
  if (items <= 0) return;
  const int64_t cost = items * cost_per_item;
  const int64_t least_tasks = threads == nullptr ? 1 : cost / kMaxTaskCost;
  const int64_t tasks = std::min<int64_t>(std::max(TasksFor(threads, cost), least_tasks), items);
  const auto run_task = [&](int64_t task) {
    [[maybe_unused]] const IeeeArithmetic mode;
    work(static_cast<int>(task * items / tasks), static_cast<int>((task + 1) * items / tasks));
  };
  if (tasks == 1) {
    run_task(0);
  } else if (node_ends.empty()) {
    threads->Run(tasks, run_task);
  } else {
    for (int64_t& end : node_ends) end = end * tasks / items;
    NodeTasks by_node(node_ends);
    threads->Run(tasks, [&](int64_t) { run_task(by_node.Take(Nodes::Usable().Current())); });
  }
}

}  // namespace moed::internal
