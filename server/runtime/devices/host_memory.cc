#include "moed/server/runtime/devices/host_memory.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>

#include "moed/kernels/core/cgroups.h"

namespace moed::server {
namespace {

// Where a version of cgroups keeps a group's memory figures.
struct CgroupFiles {
  const char* controller;  // as /proc/self/cgroup names it
  const char* limit;
  const char* usage;
  std::array<const char*, 2> cached;  // in memory.stat
};

constexpr auto kCgroupVersions = std::to_array<CgroupFiles>({
    {"", "memory.max", "memory.current", {"active_file", "inactive_file"}},
    {"memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file", "total_inactive_file"}},
});

// From a file whose lines start with a name and a number. 0 if it has no such line.
uint64_t NumberNamed(const std::filesystem::path& path, std::string_view wanted) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(wanted)) continue;
    std::string name;
    uint64_t number = 0;
    if (std::istringstream(line) >> name >> number && name == wanted) return number;
  }
  return 0;
}

void ApplyCgroup(const std::filesystem::path& group, const CgroupFiles& files, HostMemory& memory) {
  uint64_t limit = 0;
  if (!(std::ifstream(group / files.limit) >> limit)) return;  // it is "max", or there is no file
  uint64_t used = 0;
  std::ifstream(group / files.usage) >> used;
  for (const char* name : files.cached) {
    used -= std::min(used, NumberNamed(group / "memory.stat", name));
  }
  memory.total_bytes = std::min(memory.total_bytes, limit);
  memory.free_bytes = std::min(memory.free_bytes, limit - std::min(limit, used));
}

}  // namespace

HostMemory ReadHostMemory(const std::filesystem::path& root) {
  HostMemory memory{NumberNamed(root / "proc/meminfo", "MemTotal:") << 10,
                    NumberNamed(root / "proc/meminfo", "MemAvailable:") << 10};
  for (const CgroupFiles& files : kCgroupVersions) {
    for (const std::filesystem::path& group : internal::EnclosingCgroups(files.controller, root)) {
      ApplyCgroup(group, files, memory);
    }
  }
  return memory;
}

}  // namespace moed::server
