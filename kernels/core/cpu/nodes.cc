#include "moed/kernels/core/cpu/nodes.h"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

namespace moed::internal {
namespace {

// The entries of a folder that are named by `prefix` and a number.
std::map<unsigned, std::filesystem::path> NumberedEntries(const std::filesystem::path& folder,
                                                          absl::string_view prefix) {
  std::map<unsigned, std::filesystem::path> entries;
  std::error_code missing;  // in a sandbox, or without NUMA
  for (const auto& entry : std::filesystem::directory_iterator(folder, missing)) {
    const std::string name = entry.path().filename();
    absl::string_view rest = name;
    unsigned number = 0;
    if (absl::ConsumePrefix(&rest, prefix) && absl::SimpleAtoi(rest, &number)) {
      entries[number] = entry.path();
    }
  }
  return entries;
}

}  // namespace

Nodes::Nodes(const std::filesystem::path& folder, const cpu_set_t& allowed) {
  for (const auto& [node, path] : NumberedEntries(folder, "node")) {
    cpu_set_t cpus{};
    for (const auto& [cpu, link] : NumberedEntries(path, "cpu")) {
      if (CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &cpus);
    }
    if (CPU_COUNT(&cpus) > 0) cpus_.push_back(cpus);
  }
  if (cpus_.empty()) cpus_.push_back(allowed);
}

const Nodes& Nodes::Usable() {
  static const Nodes* const nodes = [] {
    cpu_set_t allowed{};
    sched_getaffinity(getpid(), sizeof(allowed), &allowed);
    return new Nodes("/sys/devices/system/node", allowed);
  }();
  return *nodes;
}

int Nodes::Current() const {
  const int cpu = sched_getcpu();
  for (int node = 1; node < count(); ++node) {
    if (CPU_ISSET(cpu, &cpus_[node])) return node;
  }
  return 0;
}

void Nodes::OnEach(absl::FunctionRef<void(int node, int thread, int threads)> work) const {
  constexpr int kMostThreads = 8;
  std::vector<std::jthread> running;
  for (int node = 0; node < count(); ++node) {
    const int threads = std::clamp(CPU_COUNT(&cpus_[node]), 1, kMostThreads);
    for (int thread = 0; thread < threads; ++thread) {
      running.emplace_back([=, this] {
        sched_setaffinity(0, sizeof(cpu_set_t), &cpus_[node]);
        work(node, thread, threads);
      });
    }
  }
}

NodeTasks::NodeTasks(std::span<const int64_t> ends) : stretches_(ends.size()) {
  for (size_t node = 0; node < ends.size(); ++node) {
    stretches_[node].next = node == 0 ? 0 : ends[node - 1];
    stretches_[node].end = ends[node];
  }
}

int64_t NodeTasks::Take(int node) {
  for (size_t tried = node;; ++tried) {
    Stretch& stretch = stretches_[tried % stretches_.size()];
    if (const int64_t task = stretch.next++; task < stretch.end) return task;
  }
}

}  // namespace moed::internal
