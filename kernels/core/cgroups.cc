#include "moed/kernels/core/cgroups.h"

#include <algorithm>
#include <cstdint>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "moed/kernels/core/host_device.h"

namespace moed::internal {

std::vector<std::filesystem::path> EnclosingCgroups(const std::string& controller,
                                                    const std::filesystem::path& root) {
  // A container may see its own group at the top, whatever path it is told.
  std::vector<std::filesystem::path> groups = {root / "sys/fs/cgroup" / controller};
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (parts.size() < 3 || !absl::StrContains("," + parts[1] + ",", "," + controller + ",")) {
      continue;
    }
    for (const auto& step : std::filesystem::path(parts[2]).relative_path()) {
      groups.push_back(groups.back() / step);
    }
  }
  return groups;
}

std::optional<int> CpuQuota(const std::filesystem::path& root) {
  std::optional<int> least;
  int64_t quota = 0;
  int64_t period = 0;
  const auto apply = [&] {
    if (quota <= 0 || period <= 0) return;  // version 1 writes -1 for no quota
    least = static_cast<int>(std::min<int64_t>(least.value_or(INT32_MAX), CeilDiv(quota, period)));
  };
  for (const std::filesystem::path& group : EnclosingCgroups("", root)) {
    if (std::ifstream(group / "cpu.max") >> quota >> period) apply();
  }
  for (const std::filesystem::path& group : EnclosingCgroups("cpu", root)) {
    if (std::ifstream(group / "cpu.cfs_quota_us") >> quota &&
        std::ifstream(group / "cpu.cfs_period_us") >> period) {
      apply();
    }
  }
  return least;
}

}  // namespace moed::internal
