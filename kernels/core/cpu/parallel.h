#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "moed/kernels/core/thread_pool.h"

namespace moed::internal {

// An op can be interrupted only between tasks, so none is much longer than 100 ms.
constexpr int64_t kMaxTaskCost = 1 << 30;

// How many tasks work of this cost is worth: 1 unless it outlasts the waking of a thread. A cost
// is the number of bytes that a copy would read and write in the same time.
int64_t TasksFor(const ThreadPool* threads, int64_t cost);

// Calls `work` on consecutive ranges that cover [0, items), with IEEE rounding and denormals
// whatever mode the thread was in. `threads` may be null. With `node_ends`, which has the end of
// the items of each of Nodes::Usable(), a thread takes those of its own node first.
void ParallelFor(ThreadPool* threads, int items, int64_t cost_per_item,
                 absl::FunctionRef<void(int begin, int end)> work,
                 std::vector<int64_t> node_ends = {});

}  // namespace moed::internal
