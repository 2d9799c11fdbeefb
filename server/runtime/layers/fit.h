// Whether layers fit on a device, before any of their weights is read.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "moed/models/checkpoint.h"
#include "moed/server/runtime/runtime.h"

namespace moed::server {

// A layer's size, with the padding that aligns the next layer.
inline uint64_t ResidentBytes(const CheckpointLayer& layer) {
  return RoundUp(layer.bytes, CheckpointLayer::kAlignment);
}

// RESOURCE_EXHAUSTED, with the flags that would help, unless the device's free memory holds the
// layers and leaves room to run calls.
absl::StatusOr<Residents> FitOnDevice(std::span<const CheckpointLayer> layers, Device& device,
                                      const Limits& limits);

// For people, such as "2.42 GB".
std::string InUnits(uint64_t bytes);

}  // namespace moed::server
