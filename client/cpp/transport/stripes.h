// Large copies, in pieces on several threads. One thread or connection moves only 1 to 6 GB/s.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "moed/client/cpp/transport/lease.h"
#include "moed/client/cpp/transport/task_pool.h"

namespace moed::transport {

// Memory of this process, and where in a buffer it goes or comes from.
template <typename Byte>
struct Extent {
  std::span<Byte> bytes;
  size_t offset = 0;
};
using Sources = std::span<const Extent<const std::byte>>;
using Targets = std::span<const Extent<std::byte>>;

// Through the buffer's server.
absl::Status WriteStriped(TaskPool& task_pool, const Lease& buffer, Sources from,
                          const Terms& terms);
absl::Status ReadStriped(TaskPool& task_pool, const Lease& buffer, Targets to, const Terms& terms);

// Through this process's mapping of the buffer.
void WriteMapped(TaskPool& task_pool, const Lease& buffer, Sources from);
void ReadMapped(TaskPool& task_pool, const Lease& buffer, Targets to);

}  // namespace moed::transport
