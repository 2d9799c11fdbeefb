// POSIX shared memory: the CPU device's buffers, and clients' regions on either device.
#pragma once

#include <sys/types.h>

#include <memory>

#include "absl/status/statusor.h"
#include "moed/server/runtime/devices/device.h"

namespace moed::server {

// Zeroed private memory, which moves into a shared memory object when it is first exported.
absl::StatusOr<std::unique_ptr<Memory>> NewHostBuffer(size_t bytes);

// Maps and pins part of an object, which `owner` must own.
absl::StatusOr<std::unique_ptr<Memory>> MapSharedMemory(const SharedMemoryRegion& region,
                                                        uid_t owner, bool read_only,
                                                        Device& device);

// Removes the objects of exported buffers that a killed server has left behind.
void RemoveOrphanedBuffers();

}  // namespace moed::server
