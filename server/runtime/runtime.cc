#include "moed/server/runtime/runtime.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/runtime/random_name.h"
#include "moed/server/runtime/size_class.h"

namespace moed::server {
namespace {

uint64_t PinnedBytesOfLanes(const Limits& limits, const DeviceInfo& device) {
  return device.shares_host_memory ? 0 : limits.streams * SizeClass(Lane::kPinnedBytes);
}

Limits WithDefaults(Limits limits, const DeviceInfo& device, const Residents& residents) {
  constexpr uint64_t kHostBytes = uint64_t{8} << 30;
  constexpr int kGraphs = 128;
  constexpr int kGraphsForEachLayer = 16;
  const bool has_model = residents.bytes > 0;
  const uint64_t third = (has_model ? residents.spare_bytes : device.memory_bytes) / 3;
  if (limits.max_device_bytes == 0) {
    limits.max_device_bytes = third + (has_model ? limits.streams * Lane::kDeviceBytes : 0);
  }
  if (limits.max_buffer_bytes == 0) limits.max_buffer_bytes = third;
  if (limits.max_host_bytes == 0) {
    // Requests that are still arriving may take as much again.
    const bool beside_weights = has_model && device.shares_host_memory;
    limits.max_host_bytes = beside_weights ? std::min(kHostBytes, third / 2) : kHostBytes;
  }
  if (limits.max_graphs == Limits::kByDefault) {
    limits.max_graphs = kGraphs + kGraphsForEachLayer * residents.layers;
  }
  limits.max_pinned_bytes = std::max(limits.max_pinned_bytes, PinnedBytesOfLanes(limits, device));
  return limits;
}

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
  const Limits limits = WithDefaults(given_limits, device->info(), residents);
  std::unique_ptr<Runtime> runtime(new Runtime(std::move(device), limits, std::move(on_lost)));
  if (residents.bytes > 0) {
    MOED_ASSIGN_OR_RETURN(runtime->resident_, runtime->device_->NewResident(residents.bytes));
  }
  const Lane::Pools pools{runtime->device_pool_, runtime->pinned_pool_, runtime->chunks_};
  for (int i = 0; i < limits.streams; ++i) {
    MOED_ASSIGN_OR_RETURN(std::unique_ptr<Lane> lane,
                          Lane::Create(*runtime->device_, pools, limits.max_graphs));
    runtime->queue_.Add(*lane);
    runtime->lanes_.push_back(std::move(lane));
  }
  return runtime;
}

Runtime::Runtime(std::unique_ptr<Device> device, const Limits& limits, OnLost on_lost)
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
      buffers_(*device_, limits_, std::bind_front(&Runtime::ForgetGraphs, this)) {}

Runtime::~Runtime() { device_->Activate(); }

absl::Status Runtime::Run(const Job& job, OpCall& call, AcceptOutputs accept_outputs) {
  const int on_all_cpus = device_->info().shares_host_memory && call.UsesResidents() ? 1 : 0;
  calls_on_all_cpus_ += on_all_cpus;
  const absl::Cleanup done = [&] { calls_on_all_cpus_ -= on_all_cpus; };
  return WithLane(job, [&](Lane& lane) { return lane.Run(call, accept_outputs, job.clock); });
}

absl::Status Runtime::Read(const Job& job, BufferSpan from, Bytes& to) {
  absl::Status status = WithLane(job, [&](Lane& lane) { return lane.Read(from, to); });
  job.clock.End(Stage::kCopyOut);
  return status;
}

absl::Status Runtime::Write(const Job& job, const Pieces& from, BufferSpan to) {
  absl::Status status = WithLane(job, [&](Lane& lane) { return lane.Write(from, to); });
  job.clock.End(Stage::kCopyIn);
  return status;
}

absl::StatusOr<Handle> Runtime::CreateBuffer(uint64_t size, Buffers::Lease lease) {
  absl::StatusOr<Handle> handle = buffers_.Create(size, lease);
  if (handle.ok() || !absl::StartsWith(handle.status().message(), "memory: ")) return handle;
  device_pool_.Shrink();
  return buffers_.Create(size, lease);
}

absl::Status Runtime::Diagnose(const Job& job, const absl::Status& status) {
  // CUDA refuses a region in the same way whether it is bad or the GPU is lost.
  if (!absl::IsInternal(status) && !absl::StartsWith(status.message(), "region.")) return status;
  return WithLane(job, [&](Lane& lane) { return lane.Settle(status); });
}

absl::Status Runtime::WithLane(const Job& job, absl::FunctionRef<absl::Status(Lane&)> work) {
  if (lost_) return absl::UnavailableError("the device is lost");
  job.clock.End(Stage::kDecode);
  MOED_ASSIGN_OR_RETURN(const LaneQueue::Lease lane, queue_.Acquire(job.abandoned));
  job.clock.End(Stage::kQueue);
  device_->Activate();
  absl::Status status = work(*lane);
  if (absl::IsUnavailable(status) && !lost_.exchange(true)) on_lost_(status);
  return status;
}

void Runtime::ForgetGraphs(std::span<const std::byte> memory) {
  for (const auto& lane : lanes_) lane->graphs().Forget(memory);
}

RuntimeUse Runtime::use() const {
  RuntimeUse use{.device_pool = device_pool_.use(),
                 .pinned_pool = SumOf(pinned_pool_.use(), chunks_.use()),
                 .calls = queue_.use(),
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
