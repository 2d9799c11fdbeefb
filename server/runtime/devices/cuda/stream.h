#pragma once

#include <memory>

#include "moed/server/runtime/devices/device.h"

namespace moed::server {

// On the calling thread's current GPU.
absl::StatusOr<std::unique_ptr<Stream>> NewCudaStream();

}  // namespace moed::server
