#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "moed/server/runtime/devices/device.h"
#include "moed/server/runtime/memory/pool.h"

namespace moed::server {

class Chunk;

// Host memory for large outputs. The device copies into it and gRPC sends from it, so the host
// never touches the bytes. Chunks have one size, so no mix of tensors fragments it. Safe from any
// thread.
class ChunkPool {
 public:
  static constexpr size_t kChunkBytes = 1 << 20;
  class Shelf;

  // Pins up to `limit` bytes as they are needed, and keeps them.
  ChunkPool(Device& device, uint64_t limit);
  ~ChunkPool();

  // Returns up to kChunkBytes, which hold whatever their last user left. The chunk is pageable when
  // no more memory can be pinned.
  Chunk Take(size_t bytes);
  PoolUse use() const;

 private:
  const std::shared_ptr<Shelf> shelf_;
};

class Chunk {
 public:
  struct GiveBack {
    std::shared_ptr<ChunkPool::Shelf> shelf;  // null for pageable memory
    void operator()(std::byte* memory) const;
  };

  Chunk(std::span<std::byte> bytes, GiveBack give_back)
      : memory_(bytes.data(), std::move(give_back)), size_(bytes.size()) {}

  std::span<std::byte> bytes() const { return {memory_.get(), size_}; }

 private:
  std::unique_ptr<std::byte, GiveBack> memory_;
  size_t size_;
};

}  // namespace moed::server
