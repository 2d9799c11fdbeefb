#include "moed/server/runtime/memory/transfers.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "moed/kernels/core/status_macros.h"

namespace moed::server {
namespace {

// Uploads go in steps of this size. Filling one takes the host 20 times as long as starting its
// copy, so the extra copies cost little.
constexpr size_t kStepBytes = 512 << 10;
// Up to this size, copying into the message's own text costs less than a slice of its own.
constexpr size_t kTextBytes = 64 << 10;

}  // namespace

absl::Status Transfers::Upload(const Pieces& from, std::byte* to) {
  for (std::string_view piece : from) {
    while (!piece.empty()) {
      if (filled_ == kStagingBytes) {
        MOED_RETURN_IF_ERROR(stream_.Wait());
        sent_ = filled_ = 0;
      }
      const size_t room = kStepBytes - filled_ % kStepBytes;
      const size_t copied = piece.copy(reinterpret_cast<char*>(staging_ + filled_), room);
      piece.remove_prefix(copied);
      filled_ += copied;
      if (copied == room) MOED_RETURN_IF_ERROR(Flush(to));
    }
  }
  MOED_RETURN_IF_ERROR(Flush(to));
  sent_ = filled_ = RoundUp(filled_, kMemoryAlignment);
  return absl::OkStatus();
}

absl::Status Transfers::Flush(std::byte*& to) {
  const size_t bytes = filled_ - sent_;
  if (bytes > 0) MOED_RETURN_IF_ERROR(stream_.Copy(to, staging_ + sent_, bytes));
  to += bytes;
  sent_ = filled_;
  return absl::OkStatus();
}

absl::Status Transfers::Download(std::span<const std::byte> from, Bytes& to) {
  for (size_t done = 0; done < from.size(); done += ChunkPool::kChunkBytes) {
    Chunk chunk = chunks_.Take(std::min(ChunkPool::kChunkBytes, from.size() - done));
    const std::span<std::byte> target = chunk.bytes();
    to.Append(std::move(chunk));
    MOED_RETURN_IF_ERROR(stream_.Copy(target.data(), from.data() + done, target.size()));
  }
  return absl::OkStatus();
}

void Transfers::Append(std::span<const std::byte> from, Bytes& to) {
  while (from.size() > kTextBytes) {
    Chunk chunk = chunks_.Take(std::min(ChunkPool::kChunkBytes, from.size()));
    std::memcpy(chunk.bytes().data(), from.data(), chunk.bytes().size());
    from = from.subspan(chunk.bytes().size());
    to.Append(std::move(chunk));
  }
  to.Append(std::string_view(reinterpret_cast<const char*>(from.data()), from.size()));
}

}  // namespace moed::server
