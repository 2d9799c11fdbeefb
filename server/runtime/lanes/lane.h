#pragma once

#include <cstddef>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "moed/server/runtime/base/job.h"
#include "moed/server/runtime/devices/device.h"
#include "moed/server/runtime/lanes/graph_cache.h"
#include "moed/server/runtime/lanes/op_call.h"
#include "moed/server/runtime/lanes/placement.h"
#include "moed/server/runtime/memory/pool.h"
#include "moed/server/runtime/memory/transfers.h"

namespace moed::server {

// Asked when an op's outputs have their final shapes, before any is fetched.
using AcceptOutputs = absl::FunctionRef<absl::Status()>;

// What one call at a time runs on: a stream, its graphs, and memory whose addresses never change.
// The stream is idle after each method, whatever the result. UNAVAILABLE means that the device is
// lost.
class Lane {
 public:
  // A call that needs more borrows from the pool while it runs.
  static constexpr size_t kDeviceBytes = 16 << 20;
  // Room for the mapped and moved tensors of the op that has the most.
  static constexpr size_t kSmallTensorsBytes = 12 * kMovedInputBytes + 32 * kMovedOutputBytes;
  static constexpr size_t kPinnedBytes = kSmallTensorsBytes + Transfers::kStagingBytes;

  struct Pools {
    Pool& device;
    Pool& pinned;
    ChunkPool& chunks;
  };

  static absl::StatusOr<std::unique_ptr<Lane>> Create(Device& device, Pools pools,
                                                      size_t max_graphs);

  // Copies in, launches, trims, and fills the outputs' buffers and sinks.
  absl::Status Run(OpCall& call, AcceptOutputs accept_outputs, StageClock& clock);
  absl::Status Read(BufferSpan from, Bytes& to);
  absl::Status Write(const Pieces& from, BufferSpan to);
  // Passes on the result of other work on the device, unless the device turns out to be lost.
  absl::Status Settle(const absl::Status& status);

  GraphCache& graphs() { return graphs_; }

 private:
  class Execution;

  Lane(const DeviceInfo& info, Pools pools, Pool::Block device_block, Pool::Block pinned_block,
       std::unique_ptr<Stream> stream, size_t max_graphs);

  Transfers NewTransfers();
  // No step may leave work running in memory that is about to be reused, even by throwing.
  absl::Status RunAndSettle(absl::FunctionRef<absl::Status()> steps);

  const bool shares_host_memory_;
  const Pools pools_;
  const Pool::Block device_block_;
  const Pool::Block pinned_block_;  // null where the device shares the host's memory
  const std::unique_ptr<Stream> stream_;
  GraphCache graphs_;  // last, so that graphs die before their memory
};

}  // namespace moed::server
