// The NUMA nodes of a host, each with its own CPUs and memory.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"

namespace moed::internal {

// The nodes that have a CPU of some set, numbered from 0. There is always at least one.
class Nodes {
 public:
  // `folder` has a nodeN/cpuM for each CPU, as Linux lists them.
  Nodes(const std::filesystem::path& folder, const cpu_set_t& allowed);
  // For the CPUs that this process may use.
  static const Nodes& Usable();

  int count() const { return static_cast<int>(cpus_.size()); }
  // The node that the calling thread runs on now.
  int Current() const;
  // Of `items` in a row, each node has an equal stretch. For count() this gives their end.
  int64_t FirstOf(int node, int64_t items) const { return items * node / count(); }

  // Calls `work` on a few new threads that are held to each node, and waits for them.
  void OnEach(absl::FunctionRef<void(int node, int thread, int threads)> work) const;

 private:
  std::vector<cpu_set_t> cpus_;
};

// Hands out numbered tasks, of which each node has a stretch. A thread gets those of its own node
// while they last, and then helps the next node, since reading far memory beats waiting.
class NodeTasks {
 public:
  // ends[n] is one past node n's last task.
  explicit NodeTasks(std::span<const int64_t> ends);

  // Safe from any thread, once for each task.
  int64_t Take(int node);

 private:
  struct alignas(64) Stretch {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  std::vector<Stretch> stretches_;
};

}  // namespace moed::internal
