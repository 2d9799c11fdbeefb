// The memory behind a buffer's handle or a model's weights, and the names by which other processes
// map it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <variant>

#include "absl/status/statusor.h"

namespace moed::server {

struct SharedMemoryRegion {
  std::string name;
  uint64_t offset = 0;
  uint64_t size = 0;
};

struct CudaIpcRegion {
  std::string ipc_handle;
  uint64_t offset = 0;
  uint64_t size = 0;
  std::string device_uuid;
};

using Region = std::variant<SharedMemoryRegion, CudaIpcRegion>;

// Safe from any thread.
class Memory {
 public:
  // Identifies a byte by its file and position, since two mappings of one file have different
  // addresses.
  struct Origin {
    uint64_t file = 0;  // 0 for none, and the position is then an address
    uint64_t position = 0;
  };

  Memory() = default;
  virtual ~Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  // Kernels reach them at this address.
  virtual std::span<std::byte> bytes() const = 0;
  virtual bool on_host() const = 0;
  virtual Origin origin() const { return {0, reinterpret_cast<uintptr_t>(bytes().data())}; }
  // False once another process has cut it short. Using it is harmless even then.
  virtual bool intact() const { return true; }

  virtual absl::StatusOr<Region> Export() {
    return absl::FailedPreconditionError("handle: is from ImportBuffer, so it cannot be exported");
  }

  // Called before and after every use of the bytes, so that Export knows when it may move them.
  virtual void BeginUse() {}
  virtual void EndUse() {}
};

// Whether `size` bytes from `offset` lie within `whole`, even where their sum would wrap.
inline bool FitsIn(uint64_t offset, uint64_t size, uint64_t whole) {
  return offset <= whole && size <= whole - offset;
}

}  // namespace moed::server
