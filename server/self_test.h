#pragma once

#include "absl/status/status.h"
#include "moed/server/runtime/devices/device.h"

namespace moed::server {

// Runs a tiny op and checks its answer. A GPU for which the program has no code opens like any
// other, and then fails every launch.
absl::Status ProveKernels(Device& device);

}  // namespace moed::server
