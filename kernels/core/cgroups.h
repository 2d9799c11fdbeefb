// The control groups whose limits hold for this process.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace moed::internal {

// The folders of the process's group and of each group above it, some of which may not exist.
// `controller` is one of version 1, or empty for version 2. `root` holds proc/ and sys/.
std::vector<std::filesystem::path> EnclosingCgroups(const std::string& controller,
                                                    const std::filesystem::path& root);

// The tightest CPU quota, rounded up to whole CPUs.
std::optional<int> CpuQuota(const std::filesystem::path& root = "/");

}  // namespace moed::internal
