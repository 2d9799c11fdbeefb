#include "moed/server/runtime/memory/pool.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/runtime/base/size_class.h"

namespace moed::server {

Pool::Pool(Device& device, MemoryKind kind, uint64_t limit, BeforeFree before_free)
    : device_(device), kind_(kind), limit_(limit), before_free_(std::move(before_free)) {}

Pool::~Pool() {
  for (const auto& [bytes, memory] : idle_) device_.Free(kind_, memory);
}

absl::StatusOr<Pool::Block> Pool::Acquire(size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto fit = idle_.lower_bound(bytes);
  // A block's spare bytes are lost to other calls while it is lent. So an idle block is used only
  // if it is at most twice the size needed, or if the spare part is at most an eighth of the limit.
  if (fit != idle_.end() && fit->first - bytes <= std::max<uint64_t>(bytes, limit_ / 8)) {
    const auto block = idle_.extract(fit);
    return Lend(block.mapped(), block.key());
  }
  const uint64_t room = limit_ - use_.used_bytes;
  if (bytes > room) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "memory: ", bytes, " bytes are needed, but ", room, " are left of ",
        kind_ == MemoryKind::kDevice ? "max_device_bytes" : "max_pinned_bytes", " (", limit_, ")"));
  }
  const size_t rounded = std::min(SizeClass(bytes), room);
  if (fit != idle_.begin()) Free(std::prev(fit));
  while (use_.reserved_bytes + rounded > limit_) FreeLargestIdle();
  absl::StatusOr<Block> block = Allocate(rounded);
  if (!absl::IsResourceExhausted(block.status())) return block;
  // The device is full although the pool is within its limit, so free all idle blocks and ask for
  // the exact size.
  while (!idle_.empty()) FreeLargestIdle();
  return Allocate(bytes);
}

void Pool::Shrink() {
  const std::lock_guard lock(mutex_);
  while (!idle_.empty()) FreeLargestIdle();
}

PoolUse Pool::use() const {
  const std::lock_guard lock(mutex_);
  return use_;
}

absl::StatusOr<Pool::Block> Pool::Allocate(size_t bytes) {
  MOED_ASSIGN_OR_RETURN(std::byte* const memory, device_.Allocate(kind_, bytes));
  ++use_.allocations;
  use_.reserved_bytes += bytes;
  return Lend(memory, bytes);
}

Pool::Block Pool::Lend(std::byte* memory, size_t bytes) {
  use_.used_bytes += bytes;
  return {memory, GiveBack{this, bytes}};
}

void Pool::Release(std::byte* memory, size_t bytes) {
  const std::lock_guard lock(mutex_);
  use_.used_bytes -= bytes;
  idle_.emplace(bytes, memory);
}

void Pool::FreeLargestIdle() { Free(std::prev(idle_.end())); }

void Pool::Free(IdleBlocks::iterator idle) {
  const auto block = idle_.extract(idle);
  before_free_({block.mapped(), block.key()});
  device_.Free(kind_, block.mapped());
  ++use_.frees;
  use_.reserved_bytes -= block.key();
}

}  // namespace moed::server
