#pragma once

#include <bit>
#include <cstdint>

#include "moed/kernels/core/host_device.h"

namespace moed::server {

// Rounds up by less than an eighth, so that sizes which are close become equal.
inline uint64_t SizeClass(uint64_t size) {
  const auto step = static_cast<int64_t>(std::bit_floor(size) / 8);
  return step == 0 ? size : RoundUp(size, step);
}

}  // namespace moed::server
