#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/kernels/core/arrays.h"

namespace moed::server {

struct LoadCounter {
  std::string name;
  std::vector<int64_t> counts;
  int64_t calls = 0;
  std::vector<int64_t> totals;  // never reset, as metrics must be
  std::vector<bool> held;       // of a layer's counter: the experts that it counts. Else empty

  bool is_layers() const { return !held.empty(); }
};

// Named running counts of choices per expert. They live on the host, so that a call is counted
// only after it has succeeded. Safe from any thread.
class LoadCounters {
 public:
  static constexpr size_t kMaxNameBytes = 128;
  enum class AfterReading : uint8_t { kKeep, kReset, kRemove };

  explicit LoadCounters(size_t max_counters) : max_counters_(max_counters) {}

  // Whether Add would now take that many counts.
  absl::Status Check(const std::string& name, size_t experts);
  // Makes the counter if it is new. Changes nothing on failure.
  absl::Status Add(const std::string& name, std::span<const int64_t> counts);
  // Makes a layer's counter, which the limit does not count, Add refuses, and Read never removes.
  void AddLayer(const std::string& name, int num_experts, std::span<const int> held);
  // Counts one call of that layer. The ids may be anything.
  void AddChoices(const std::string& name, internal::IndexArray ids, int64_t slots);
  // The counter of that name, or all of them for an empty name.
  absl::StatusOr<std::vector<LoadCounter>> Read(const std::string& name, AfterReading after);

 private:
  absl::Status CheckLocked(const std::string& name, size_t experts) const;

  const size_t max_counters_;
  std::mutex mutex_;
  std::map<std::string, LoadCounter> counters_;
  size_t layers_ = 0;  // among them
};

}  // namespace moed::server
