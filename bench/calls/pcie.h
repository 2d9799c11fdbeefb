#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace moed::bench {

// GB/s between pinned host memory and the GPU with this UUID: the median of a 64 MiB copy in,
// followed by one out. An error means that this process has no such GPU.
absl::StatusOr<double> PinnedBandwidth(const std::string& uuid);

}  // namespace moed::bench
