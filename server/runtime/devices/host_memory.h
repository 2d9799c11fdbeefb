#pragma once

#include <cstdint>
#include <filesystem>

namespace moed::server {

// The host's memory as this process may use it: a container or a service is killed at its cgroup's
// limit, whatever its node has.
struct HostMemory {
  uint64_t total_bytes = 0;
  uint64_t free_bytes = 0;  // with the cached files, which the kernel drops when it needs room
};

// `root` holds proc/ and sys/.
HostMemory ReadHostMemory(const std::filesystem::path& root = "/");

}  // namespace moed::server
