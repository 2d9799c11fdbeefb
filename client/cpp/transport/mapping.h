#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace moed::transport {

// Memory that this process shares with a server. The last copy unmaps it.
struct Mapping {
  std::shared_ptr<std::byte> data;
  std::optional<int> cuda_device;  // where `data` is a device pointer
};

// Part of an existing POSIX shared memory object.
absl::StatusOr<Mapping> MapSharedMemory(const std::string& name, size_t offset, size_t size);

std::string NewSharedMemoryName();

// A new object, which only this user can open. The caller unlinks the name. This also removes the
// objects of clients that were killed before they could.
absl::StatusOr<Mapping> CreateSharedMemory(const std::string& name, size_t size);

}  // namespace moed::transport
