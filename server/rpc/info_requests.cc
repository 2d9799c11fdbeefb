#include "moed/server/rpc/info_requests.h"

#include "moed/kernels/core/status_macros.h"
#include "moed/server/runtime/layers/fit.h"
#include "moed/server/runtime/layers/served_model.h"
#include "moed/server/version.h"

namespace moed::server {
namespace {

void Write(const DeviceInfo& from, v1::Device& to) {
  to.set_kind(from.kind == DeviceKind::kCuda ? v1::DEVICE_KIND_CUDA : v1::DEVICE_KIND_CPU);
  to.set_name(from.name);
  to.set_description(from.description);
  to.set_memory_bytes(from.memory_bytes);
  to.set_uuid(from.uuid);
}

void Write(const PoolUse& from, v1::PoolUse& to) {
  to.set_reserved_bytes(from.reserved_bytes);
  to.set_used_bytes(from.used_bytes);
  to.set_allocations(from.allocations);
  to.set_frees(from.frees);
}

void Write(const GraphUse& from, v1::GraphUse& to) {
  to.set_captures(from.captures);
  to.set_replays(from.replays);
  to.set_failed_captures(from.failed_captures);
  to.set_cached(from.cached);
  to.set_eager_runs(from.eager_runs);
}

void Write(const BufferUse& from, v1::BufferUse& to) {
  to.set_buffers(static_cast<int32_t>(from.buffers));
  to.set_buffer_bytes(from.buffer_bytes);
  to.set_regions(static_cast<int32_t>(from.regions));
  to.set_region_bytes(from.region_bytes);
  to.set_expired_handles(from.expired_handles);
}

void Write(const CheckpointLayer& from, v1::Layer& to) {
  to.set_index(from.index);
  to.set_prefix(from.prefix);
  to.set_hidden_size(from.hidden_size);
  to.set_inner_size(from.inner_size);
  to.set_shared_inner_size(from.shared_inner_size);
  to.set_num_experts(from.num_experts);
  to.set_top_k(from.options.router.top_k);
  to.set_weight_format(from.format);
  to.set_weight_bytes(ResidentBytes(from));
  to.set_needs_choices(!from.needs_choices.empty());
  to.mutable_experts()->Assign(from.part.experts.begin(), from.part.experts.end());
  to.set_adds_shared(from.part.adds_shared);
  to.set_expert_bytes(from.expert_bytes);
}

void Write(const ServedModel& from, v1::Model& to) {
  const std::vector<int>& moe_layers = from.checkpoint().moe_layers();
  to.set_type(from.checkpoint().model_type());
  to.set_fingerprint(from.fingerprint());
  for (const ServedModel::Layer& layer : from.layers()) Write(layer.stored, *to.add_layers());
  to.mutable_moe_layers()->Assign(moe_layers.begin(), moe_layers.end());
  to.set_weight_bytes(from.residents().bytes);
  to.set_loaded(from.loaded());
  to.set_shard(from.shard().index);
  to.set_shards(from.shard().count);
  to.set_holding(from.holding());
}

LoadCounters::AfterReading AfterReading(const v1::GetLoadRequest& request) {
  if (request.remove()) return LoadCounters::AfterReading::kRemove;
  return request.reset() ? LoadCounters::AfterReading::kReset : LoadCounters::AfterReading::kKeep;
}

absl::Status AdmitCounters(const std::string& name, Serving& serving) {
  constexpr size_t kLongestCount = 10;
  MOED_ASSIGN_OR_RETURN(
      const std::vector<LoadCounter> counters,
      serving.runtime().load_counters().Read(name, LoadCounters::AfterReading::kKeep));
  uint64_t bytes = 0;
  for (const LoadCounter& counter : counters) {
    bytes += kResponseOverhead + counter.name.size() + kLongestCount * counter.counts.size();
  }
  return serving.AdmitResponse("name", bytes);
}

}  // namespace

v1::Limits LimitsMessage(const Limits& limits) {
  v1::Limits message;
  message.set_max_message_bytes(limits.max_message_bytes);
  message.set_max_output_bytes(limits.max_output_bytes);
  message.set_max_device_bytes(limits.max_device_bytes);
  message.set_max_pinned_bytes(limits.max_pinned_bytes);
  message.set_streams(limits.lanes);
  message.set_max_queue(limits.max_queue);
  message.set_max_merged_tokens(limits.max_merged_tokens);
  message.set_max_graphs(limits.max_graphs);
  message.set_max_load_counters(limits.max_load_counters);
  message.set_max_host_bytes(limits.max_host_bytes);
  message.set_max_buffer_bytes(limits.max_buffer_bytes);
  message.set_max_buffers(limits.max_buffers);
  message.set_max_region_bytes(limits.max_region_bytes);
  message.set_max_regions(limits.max_regions);
  message.set_max_exchanges(limits.max_exchanges);
  message.set_lease_seconds(limits.lease_seconds);
  message.set_send_timeout_seconds(limits.send_timeout_seconds);
  message.set_max_connections(limits.max_connections);
  message.set_max_lease_seconds(Limits::kLongestLeaseSeconds);
  return message;
}

absl::Status Serve(const v1::GetInfoRequest& /*request*/, Serving& serving) {
  const Runtime& runtime = serving.runtime();
  const RuntimeUse use = runtime.use();
  v1::GetInfoResponse response;
  response.set_version(kVersion);
  response.set_server_id(runtime.id());
  Write(runtime.device(), *response.mutable_device());
  if (serving.model() != nullptr) Write(*serving.model(), *response.mutable_model());
  *response.mutable_limits() = LimitsMessage(runtime.limits());
  Write(use.device_pool, *response.mutable_device_pool());
  Write(use.pinned_pool, *response.mutable_pinned_pool());
  Write(use.graphs, *response.mutable_graphs());
  Write(use.buffers, *response.mutable_buffers());
  response.mutable_merging()->set_batches(use.merging.batches);
  response.mutable_merging()->set_calls(use.merging.calls);
  response.set_running_calls(use.calls.running);
  response.set_queued_calls(use.calls.queued);
  response.set_host_bytes(use.host_bytes);
  response.set_open_exchanges(static_cast<int32_t>(use.open_exchanges));
  response.set_regions_allowed(serving.caller().region_user().ok());
  serving.response() = Serialize(response);
  return absl::OkStatus();
}

absl::Status Serve(const v1::GetLoadRequest& request, Serving& serving) {
  // The size is checked before any reset, since a refusal after it would lose the counts.
  MOED_RETURN_IF_ERROR(AdmitCounters(request.name(), serving));
  MOED_ASSIGN_OR_RETURN(
      const std::vector<LoadCounter> counters,
      serving.runtime().load_counters().Read(request.name(), AfterReading(request)));
  v1::GetLoadResponse response;
  for (const LoadCounter& counter : counters) {
    v1::LoadCounter& message = *response.add_counters();
    message.set_name(counter.name);
    message.mutable_counts()->Assign(counter.counts.begin(), counter.counts.end());
    message.set_calls(counter.calls);
  }
  serving.response() = Serialize(response);
  return absl::OkStatus();
}

}  // namespace moed::server
