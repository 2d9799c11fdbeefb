#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "moed/server/runtime/devices/device.h"
#include "moed/server/runtime/memory/bytes.h"
#include "moed/server/runtime/memory/chunk_pool.h"

namespace moed::server {

// One call's copies between messages and device memory, by the copy engine.
class Transfers {
 public:
  static constexpr size_t kStagingBytes = 4 << 20;

  // `staging` is pinned, and no earlier work on the stream may still be using it.
  Transfers(Stream& stream, std::byte* staging, ChunkPool& chunks)
      : stream_(stream), staging_(staging), chunks_(chunks) {}

  // The host fills one part of the staging memory while the stream copies the previous part. The
  // last copy may still be running on return.
  absl::Status Upload(const Pieces& from, std::byte* to);
  // The bytes are in `to` once the stream has been waited for, and `to` must live until then.
  absl::Status Download(std::span<const std::byte> from, Bytes& to);
  // For memory that the host can read.
  void Append(std::span<const std::byte> from, Bytes& to);

 private:
  absl::Status Flush(std::byte*& to);

  Stream& stream_;
  std::byte* const staging_;
  ChunkPool& chunks_;
  size_t sent_ = 0;  // offsets in the staging
  size_t filled_ = 0;
};

}  // namespace moed::server
