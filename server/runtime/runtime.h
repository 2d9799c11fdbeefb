#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/server/runtime/base/quota.h"
#include "moed/server/runtime/base/server_limits.h"
#include "moed/server/runtime/batches/batch_queue.h"
#include "moed/server/runtime/buffers/buffers.h"
#include "moed/server/runtime/devices/device.h"
#include "moed/server/runtime/lanes/lane.h"
#include "moed/server/runtime/lanes/lane_queue.h"
#include "moed/server/runtime/load_counters.h"
#include "moed/server/runtime/memory/pool.h"
#include "moed/server/runtime/memory/uploader.h"

namespace moed::server {

struct MergeUse {
  uint64_t batches = 0;
  uint64_t calls = 0;
};

struct RuntimeUse {
  PoolUse device_pool;
  PoolUse pinned_pool;
  GraphUse graphs;
  QueueUse calls;
  MergeUse merging;
  BufferUse buffers;
  uint64_t host_bytes = 0;
  uint64_t open_exchanges = 0;
};

// The weights that a runtime holds for as long as it lives.
struct Residents {
  uint64_t bytes = 0;
  int layers = 0;            // each of which needs graphs of its own
  uint64_t spare_bytes = 0;  // of the device, beside the weights and the lanes
};

// Runs ops on one device for any number of threads, and holds what outlives their calls. It knows
// nothing of gRPC or protobuf.
class Runtime {
 public:
  using OnLost = std::function<void(const absl::Status&)>;

  // `on_lost` is called once, by the first job to find that the device is lost.
  static absl::StatusOr<std::unique_ptr<Runtime>> Create(std::unique_ptr<Device> device,
                                                         const Limits& given_limits,
                                                         const Residents& residents,
                                                         OnLost on_lost);
  ~Runtime();

  // Each waits for a lane, and runs on the calling thread from start to end.
  absl::Status Run(const Job& job, OpCall& call, AcceptOutputs accept_outputs);
  absl::Status Read(const Job& job, BufferSpan from, Bytes& to);
  absl::Status Write(const Job& job, const Pieces& from, BufferSpan to);
  // Runs a call of the resident layer at that position, in a batch with others if it can. It blocks
  // the calling thread, though the thread of another call may do the work.
  absl::Status RunLayer(const Job& job, int position, OpCall& call);

  // As Buffers::Create, but the pool's idle memory gives way to it.
  absl::StatusOr<Handle> CreateBuffer(uint64_t size, Buffers::Lease lease);
  // Passes on an error from using the device without a lane, unless the device turns out to be
  // lost.
  absl::Status Diagnose(const Job& job, const absl::Status& status);

  // Null without residents. No call may use it before it has been filled.
  std::byte* resident_memory() const { return resident_ ? resident_->bytes().data() : nullptr; }
  absl::StatusOr<std::unique_ptr<Uploader>> NewUploader() { return Uploader::Create(*device_); }
  // Counts the running calls that need every CPU for their kernels.
  const std::atomic<int>& calls_on_all_cpus() const { return calls_on_all_cpus_; }

  Buffers& buffers() { return buffers_; }
  LoadCounters& load_counters() { return load_counters_; }
  Quota& host_bytes() { return host_bytes_; }
  Quota& exchanges() { return exchanges_; }

  const std::string& id() const { return id_; }
  const DeviceInfo& device() const { return device_->info(); }
  const Limits& limits() const { return limits_; }  // with the defaults worked out
  RuntimeUse use() const;
  // That can be running or waiting at once, each of which blocks a thread.
  int MostCalls() const;

 private:
  Runtime(std::unique_ptr<Device> device, const Limits& limits, int layers, OnLost on_lost);

  absl::Status RunOn(LaneQueue& lanes, const Job& job, OpCall& call, AcceptOutputs accept_outputs);
  absl::Status RunBatchOn(LaneQueue& lanes, const Job& job, OpCall& call,
                          AcceptOutputs accept_outputs, size_t calls);
  absl::Status WithLane(LaneQueue& lanes, const Job& job,
                        absl::FunctionRef<absl::Status(Lane&)> work);
  // Must precede freeing any memory that a job has used.
  void ForgetGraphs(std::span<const std::byte> memory);

  const std::string id_;
  const std::unique_ptr<Device> device_;
  const Limits limits_;
  const OnLost on_lost_;
  std::atomic<bool> lost_ = false;
  std::atomic<int> calls_on_all_cpus_ = 0;
  std::unique_ptr<Memory> resident_;
  Quota host_bytes_;
  Quota exchanges_;
  LoadCounters load_counters_;
  Pool device_pool_;
  Pool pinned_pool_;
  ChunkPool chunks_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  LaneQueue queue_;
  // Batches have one of the lanes to themselves, unless it is the only one. So they never wait
  // behind long calls, and each of their graphs is captured once.
  const bool batches_have_lane_;
  LaneQueue batch_lane_{/*max_waiting=*/0};
  BatchQueue batches_;
  std::atomic<uint64_t> batches_run_ = 0;
  std::atomic<uint64_t> calls_batched_ = 0;
  Buffers buffers_;  // last, since freeing a buffer visits the lanes
};

}  // namespace moed::server
