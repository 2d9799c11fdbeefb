#include "moed/server/runtime/memory/chunk_pool.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <vector>

namespace moed::server {

// Shared with the chunks, because gRPC may drop its last ones after the server has stopped.
class ChunkPool::Shelf {
 public:
  Shelf(Device& device, uint64_t limit) : device_(device), limit_(limit) {}

  // Null when there is none.
  std::byte* Take() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty() && !Grow()) return nullptr;
    std::byte* const chunk = idle_.back();
    idle_.pop_back();
    use_.used_bytes += kChunkBytes;
    return chunk;
  }

  void Put(std::byte* chunk) {
    const std::lock_guard lock(mutex_);
    idle_.push_back(chunk);
    use_.used_bytes -= kChunkBytes;
    if (use_.used_bytes == 0) all_back_.notify_all();
  }

  // Chunks that gRPC is still sending after this long are not freed until the process ends.
  void Close() {
    std::unique_lock lock(mutex_);
    if (!all_back_.wait_for(lock, std::chrono::seconds(2), [&] { return use_.used_bytes == 0; })) {
      return;
    }
    for (std::byte* slab : slabs_) device_.Free(MemoryKind::kPinned, slab);
  }

  PoolUse use() const {
    const std::lock_guard lock(mutex_);
    return use_;
  }

 private:
  static constexpr size_t kSlabBytes = 16 * kChunkBytes;

  bool Grow() {
    if (use_.reserved_bytes + kSlabBytes > limit_) return false;
    const absl::StatusOr<std::byte*> slab = device_.Allocate(MemoryKind::kPinned, kSlabBytes);
    if (!slab.ok()) return false;
    slabs_.push_back(*slab);
    ++use_.allocations;
    use_.reserved_bytes += kSlabBytes;
    for (size_t at = 0; at < kSlabBytes; at += kChunkBytes) idle_.push_back(*slab + at);
    return true;
  }

  Device& device_;
  const uint64_t limit_;
  mutable std::mutex mutex_;
  std::condition_variable all_back_;
  std::vector<std::byte*> slabs_;
  std::vector<std::byte*> idle_;
  PoolUse use_;
};

ChunkPool::ChunkPool(Device& device, uint64_t limit)
    : shelf_(std::make_shared<Shelf>(device, limit)) {}

ChunkPool::~ChunkPool() { shelf_->Close(); }

Chunk ChunkPool::Take(size_t bytes) {
  if (std::byte* const pinned = shelf_->Take()) return {{pinned, bytes}, {shelf_}};
  return {{new std::byte[bytes], bytes}, {}};
}

PoolUse ChunkPool::use() const { return shelf_->use(); }

void Chunk::GiveBack::operator()(std::byte* memory) const {
  if (shelf == nullptr) {
    delete[] memory;
  } else {
    shelf->Put(memory);
  }
}

}  // namespace moed::server
