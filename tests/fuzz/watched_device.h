#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "moed/server/runtime/devices/device.h"

namespace moed::fuzz {

// The CPU device, with buffers on the heap, where ASan guards them. A process has one.
std::unique_ptr<server::Device> OpenWatchedDevice();

// Its first allocation, which is the block of a server's only lane, and its first buffer.
std::span<std::byte> LaneBlock();
std::span<std::byte> FirstBuffer();

}  // namespace moed::fuzz
