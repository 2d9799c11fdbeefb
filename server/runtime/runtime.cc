#include "moed/server/runtime/runtime.h"

#include <sys/resource.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "moed/kernels/core/interruption.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/runtime/base/random_name.h"
#include "moed/server/runtime/base/size_class.h"
#include "moed/server/runtime/devices/host_memory.h"

namespace moed::server {
namespace {

uint64_t PinnedBytesOfLanes(const Limits& limits, const DeviceInfo& device) {
  return device.shares_host_memory ? 0 : limits.lanes * SizeClass(Lane::kPinnedBytes);
}

// Connections may use half of the descriptors, which leaves the rest for regions and files. They
// may use a sixteenth of the memory, at up to 128 KiB each.
int DefaultConnections(uint64_t host_bytes) {
  constexpr uint64_t kMost = 16384;
  constexpr uint64_t kConnectionBytes = 128 << 10;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return static_cast<int>(
      std::min<uint64_t>({kMost, files.rlim_cur / 2, host_bytes / 16 / kConnectionBytes}));
}

// What the device has for calls and buffers, beside the weights and the lanes. Without a model the
// CPU device counts all that it may use, since its free memory changes from minute to minute.
absl::StatusOr<uint64_t> SpareBytes(Device& device, const Residents& residents, uint64_t lanes) {
  if (residents.bytes > 0) return residents.spare_bytes;
  uint64_t bytes = device.info().memory_bytes;
  if (!device.info().shares_host_memory) {
    MOED_ASSIGN_OR_RETURN(bytes, device.FreeBytes());
  }
  return bytes - std::min(bytes, lanes);
}

absl::StatusOr<Limits> WithDefaults(Limits limits, Device& device, const Residents& residents) {
  constexpr uint64_t kMostHostBytes = uint64_t{8} << 30;
  constexpr uint64_t kMostPinnedBytes = uint64_t{1} << 30;
  constexpr int kGraphs = 128;
  constexpr int kGraphsForEachLayer = 48;  // a batch's 16 sizes, for three kinds of call
  const uint64_t host = ReadHostMemory().total_bytes;
  const uint64_t lanes = limits.lanes * Lane::kDeviceBytes;
  MOED_ASSIGN_OR_RETURN(const uint64_t spare, SpareBytes(device, residents, lanes));
  if (limits.max_device_bytes == 0) limits.max_device_bytes = lanes + spare / 3;
  if (limits.max_buffer_bytes == 0) limits.max_buffer_bytes = spare / 3;
  if (limits.max_host_bytes == 0) {
    // Requests that are still arriving may take a quarter as much again.
    limits.max_host_bytes =
        std::min(kMostHostBytes, device.info().shares_host_memory ? spare / 6 : host / 3);
  }
  if (limits.max_pinned_bytes == 0) limits.max_pinned_bytes = std::min(kMostPinnedBytes, host / 8);
  limits.max_pinned_bytes =
      std::max(limits.max_pinned_bytes, PinnedBytesOfLanes(limits, device.info()));
  if (limits.max_graphs == Limits::kByDefault) {
    limits.max_graphs = kGraphs + kGraphsForEachLayer * residents.layers;
  }
  if (limits.max_connections == Limits::kByDefault) {
    limits.max_connections = DefaultConnections(host);
  }
  return limits;
}

bool PadsBatches(const Limits& limits, const DeviceInfo& device) {
  return device.has_graphs && limits.max_graphs > 0;
}

// The other lanes would have taken a call each, so these wait beside max_queue.
int MostWaitingForBatches(const Limits& limits) { return limits.max_queue + limits.lanes - 1; }

PoolUse SumOf(const PoolUse& a, const PoolUse& b) {
  return {a.reserved_bytes + b.reserved_bytes, a.used_bytes + b.used_bytes,
          a.allocations + b.allocations, a.frees + b.frees};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Runtime>> Runtime::Create(std::unique_ptr<Device> device,
                                                         const Limits& given_limits,
                                                         const Residents& residents,
                                                         OnLost on_lost) {
  device->Activate();
  MOED_ASSIGN_OR_RETURN(const Limits limits, WithDefaults(given_limits, *device, residents));
  std::unique_ptr<Runtime> runtime(
      new Runtime(std::move(device), limits, residents.layers, std::move(on_lost)));
  if (residents.bytes > 0) {
    MOED_ASSIGN_OR_RETURN(runtime->resident_, runtime->device_->NewResident(residents.bytes));
  }
  const Lane::Pools pools{runtime->device_pool_, runtime->pinned_pool_, runtime->chunks_};
  for (int i = 0; i < limits.lanes; ++i) {
    MOED_ASSIGN_OR_RETURN(std::unique_ptr<Lane> lane,
                          Lane::Create(*runtime->device_, pools, limits.max_graphs));
    (i == 0 && runtime->batches_have_lane_ ? runtime->batch_lane_ : runtime->queue_).Add(*lane);
    runtime->lanes_.push_back(std::move(lane));
  }
  return runtime;
}

Runtime::Runtime(std::unique_ptr<Device> device, const Limits& limits, int layers, OnLost on_lost)
    : id_(RandomName(8)),
      device_(std::move(device)),
      limits_(limits),
      on_lost_(std::move(on_lost)),
      host_bytes_("max_host_bytes", limits_.max_host_bytes),
      exchanges_("max_exchanges", limits_.max_exchanges),
      load_counters_(limits_.max_load_counters),
      device_pool_(*device_, MemoryKind::kDevice, limits_.max_device_bytes,
                   std::bind_front(&Runtime::ForgetGraphs, this)),
      pinned_pool_(*device_, MemoryKind::kPinned, PinnedBytesOfLanes(limits_, device_->info()),
                   std::bind_front(&Runtime::ForgetGraphs, this)),
      chunks_(*device_, limits_.max_pinned_bytes - pinned_pool_.limit()),
      queue_(limits_.max_queue),
      batches_have_lane_(layers > 0 && limits_.max_merged_tokens > 0 && limits_.lanes > 1),
      batches_({.layers = layers,
                .max_tokens = limits_.max_merged_tokens,
                .max_waiting = static_cast<size_t>(MostWaitingForBatches(limits_)),
                .padded = PadsBatches(limits_, device_->info()),
                .spins = !device_->info().shares_host_memory},
               std::bind_front(&Runtime::RunBatchOn, this,
                               std::ref(batches_have_lane_ ? batch_lane_ : queue_))),
      buffers_(*device_, limits_, std::bind_front(&Runtime::ForgetGraphs, this)) {}

Runtime::~Runtime() { device_->Activate(); }

absl::Status Runtime::Run(const Job& job, OpCall& call, AcceptOutputs accept_outputs) {
  return RunOn(queue_, job, call, accept_outputs);
}

absl::Status Runtime::RunLayer(const Job& job, int position, OpCall& call) {
  const bool fits = Batch::CanHold(call);
  // A gate alone reads too little to gain from a batch, and would lose a turn waiting for one.
  if (fits && TokensOf(call) <= limits_.max_merged_tokens && WantsRows(call)) {
    return batches_.Run(job, position, call);
  }
  OpCall* const only = &call;
  Batch batch({&only, 1}, fits && PadsBatches(limits_, device_->info()));
  MOED_RETURN_IF_ERROR(batch.Run([&](OpCall& padded, AcceptOutputs accept_outputs) {
    return RunBatchOn(queue_, job, padded, accept_outputs, /*calls=*/1);
  }));
  batch.Deliver();
  return absl::OkStatus();
}

absl::Status Runtime::RunBatchOn(LaneQueue& lanes, const Job& job, OpCall& call,
                                 AcceptOutputs accept_outputs, size_t calls) {
  MOED_RETURN_IF_ERROR(RunOn(lanes, job, call, accept_outputs));
  if (WantsRows(call)) {
    calls_batched_ += calls;
    ++batches_run_;
  }
  return absl::OkStatus();
}

absl::Status Runtime::RunOn(LaneQueue& lanes, const Job& job, OpCall& call,
                            AcceptOutputs accept_outputs) {
  const int on_all_cpus = device_->info().shares_host_memory && call.UsesResidents() ? 1 : 0;
  calls_on_all_cpus_ += on_all_cpus;
  const absl::Cleanup done = [&] { calls_on_all_cpus_ -= on_all_cpus; };
  return WithLane(lanes, job, [&](Lane& lane) {
    std::optional<internal::Interruption> interruption;
    if (device_->info().shares_host_memory) interruption.emplace(job.abandoned);
    return lane.Run(call, accept_outputs, job.clock);
  });
}

absl::Status Runtime::Read(const Job& job, BufferSpan from, Bytes& to) {
  absl::Status status = WithLane(queue_, job, [&](Lane& lane) { return lane.Read(from, to); });
  job.clock.End(Stage::kCopyOut);
  return status;
}

absl::Status Runtime::Write(const Job& job, const Pieces& from, BufferSpan to) {
  absl::Status status = WithLane(queue_, job, [&](Lane& lane) { return lane.Write(from, to); });
  job.clock.End(Stage::kCopyIn);
  return status;
}

absl::StatusOr<Handle> Runtime::CreateBuffer(uint64_t size, Buffers::Lease lease) {
  return buffers_.Create(size, lease, [this] { device_pool_.Shrink(); });
}

absl::Status Runtime::Diagnose(const Job& job, const absl::Status& status) {
  return WithLane(queue_, job, [&](Lane& lane) { return lane.Settle(status); });
}

absl::Status Runtime::WithLane(LaneQueue& lanes, const Job& job,
                               absl::FunctionRef<absl::Status(Lane&)> work) {
  if (lost_) return absl::UnavailableError("the device is lost");
  job.clock.End(Stage::kDecode);
  MOED_ASSIGN_OR_RETURN(const LaneQueue::Lease lane, lanes.Acquire(job.abandoned));
  job.clock.End(Stage::kQueue);
  device_->Activate();
  absl::Status status = work(*lane);
  if (absl::IsUnavailable(status) && !lost_.exchange(true)) on_lost_(status);
  return status;
}

void Runtime::ForgetGraphs(std::span<const std::byte> memory) {
  for (const auto& lane : lanes_) lane->graphs().Forget(memory);
}

int Runtime::MostCalls() const {
  return limits_.lanes + limits_.max_queue + limits_.max_merged_tokens +
         MostWaitingForBatches(limits_);
}

RuntimeUse Runtime::use() const {
  const QueueUse alone = queue_.use();
  const QueueUse batched = batches_.use();
  // Where a batch runs on the only lane, that lane's queue counts it too.
  const int running = batches_have_lane_ ? alone.running + batched.running
                                         : std::max(alone.running, batched.running);
  RuntimeUse use{.device_pool = device_pool_.use(),
                 .pinned_pool = SumOf(pinned_pool_.use(), chunks_.use()),
                 .calls = {running, alone.queued + batched.queued},
                 .merging = {batches_run_, calls_batched_},
                 .buffers = buffers_.use(),
                 .host_bytes = host_bytes_.used(),
                 .open_exchanges = exchanges_.used()};
  for (const auto& lane : lanes_) {
    const GraphUse graphs = lane->graphs().use();
    use.graphs.captures += graphs.captures;
    use.graphs.replays += graphs.replays;
    use.graphs.failed_captures += graphs.failed_captures;
    use.graphs.cached += graphs.cached;
    use.graphs.eager_runs += graphs.eager_runs;
  }
  return use;
}

}  // namespace moed::server
