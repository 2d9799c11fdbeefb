#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "absl/status/statusor.h"
#include "moed/server/runtime/devices/device.h"

namespace moed::server {

struct PoolUse {
  uint64_t reserved_bytes = 0;
  uint64_t used_bytes = 0;
  uint64_t allocations = 0;
  uint64_t frees = 0;
};

// Lends whole allocations of one kind, and keeps them when they come back. When no idle block
// suits, a new one replaces the largest that is too small. So blocks only grow, and any steady mix
// of sizes soon stops allocating.
class Pool {
 public:
  struct GiveBack {
    Pool* pool;
    size_t bytes;
    void operator()(std::byte* memory) const { pool->Release(memory, bytes); }
  };
  // Holds whatever its last user left there.
  using Block = std::unique_ptr<std::byte, GiveBack>;
  using BeforeFree = std::function<void(std::span<const std::byte>)>;

  // `before_free` is called with each block just before it is freed.
  Pool(Device& device, MemoryKind kind, uint64_t limit, BeforeFree before_free);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  absl::StatusOr<Block> Acquire(size_t bytes);
  // Gives the idle blocks back to the device.
  void Shrink();

  uint64_t limit() const { return limit_; }
  PoolUse use() const;

 private:
  using IdleBlocks = std::multimap<size_t, std::byte*>;  // by size

  absl::StatusOr<Block> Allocate(size_t bytes);
  Block Lend(std::byte* memory, size_t bytes);
  void Release(std::byte* memory, size_t bytes);
  void FreeLargestIdle();
  void Free(IdleBlocks::iterator idle);

  Device& device_;
  const MemoryKind kind_;
  const uint64_t limit_;
  const BeforeFree before_free_;

  mutable std::mutex mutex_;
  IdleBlocks idle_;
  PoolUse use_;
};

}  // namespace moed::server
