#include "moed/kernels/route/route.h"

#include "moed/kernels/core/check.h"
#include "moed/kernels/plan/plan_internal.h"
#include "moed/kernels/route/losses.h"
#include "moed/kernels/route/route_internal.h"

namespace moed {
namespace internal {
namespace {

Gate RouteGate(const Route::Options& options, const Route::Inputs& inputs) {
  return GateOf(options.router, inputs.logits, inputs.expert_scales);
}

int LogicalExperts(const Gate& gate) { return gate.experts + gate.router.shared_experts; }

absl::Status CheckSelection(const Gate& gate, const Route::Inputs& inputs) {
  MOED_RETURN_IF_ERROR(
      CheckOptional("bias", inputs.bias, kFloats, {SameAs("logits", gate.experts, "experts")}));
  MOED_RETURN_IF_ERROR(CheckOptional("forced_ids", inputs.forced_ids, kIndices,
                                     {SameAs("logits", gate.tokens, "tokens"),
                                      SameAs("router.top_k", gate.router.top_k, "slots")}));
  if (gate.router.score == Score::kSparseMixer && (inputs.bias || inputs.forced_ids)) {
    return Invalid(inputs.bias ? "bias" : "forced_ids", "cannot go with SCORE_SPARSE_MIXER");
  }
  return CheckPadding(gate, inputs.active_tokens, inputs.padding_mask);
}

absl::Status CheckReplicas(const Gate& gate, const Tensor& replicas) {
  MOED_RETURN_IF_ERROR(
      CheckRange("router.replica_rotation", gate.router.replica_rotation, 0, INT32_MAX));
  if (replicas && LogicalExperts(gate) > kMaxExperts) {
    return Invalid("replicas", "can map at most ", kMaxExperts, " experts, shared ones included");
  }
  return CheckOptional(
      "replicas", replicas, kIndices,
      {SameAs("the router", LogicalExperts(gate), "experts"), {"replicas", 1, kMaxReplicas}});
}

// A layout for other experts than the router's would drop choices without a word.
absl::Status CheckLayoutFits(const Gate& gate, const LayoutOptions& layout,
                             const Tensor& replicas) {
  const int given = layout.num_experts;
  if (replicas) {
    if (given != 0) return absl::OkStatus();
    return Invalid("layout.num_experts", "is needed with replicas: the number of physical experts");
  }
  const bool only_real =
      gate.router.shared_experts == 0 && given == gate.experts - gate.router.zero_experts;
  if (given == 0 || given == LogicalExperts(gate) || only_real) return absl::OkStatus();
  return Invalid("layout.num_experts", "is ", given, ", but logits has ", gate.experts,
                 " experts, router.shared_experts is ", gate.router.shared_experts,
                 " and router.zero_experts is ", gate.router.zero_experts);
}

void EnqueueReplicas(const Route::Options& options, const Route::Inputs& inputs,
                     const Route::Outputs& outputs, Launcher& launcher) {
  const int experts = static_cast<int>(inputs.replicas.shape[0]);
  Plan::Outputs logical;
  launcher.Require(logical.slot_rows, DType::kI32, outputs.ids.shape);
  launcher.Require(logical.offsets, DType::kI32, {experts + 1});
  Plan::Enqueue({.layout = {.num_experts = experts}}, {.ids = outputs.ids}, logical, launcher);
  launcher.Launch(
      ReplicaStage{.slots = static_cast<int>(outputs.ids.shape.elements()),
                   .experts = experts,
                   .max_replicas = static_cast<int>(inputs.replicas.shape[1]),
                   .physical_experts = options.layout ? options.layout->num_experts : kMaxExperts,
                   .rotation = options.router.replica_rotation,
                   .replicas = Indices(inputs.replicas),
                   .slot_rows = logical.slot_rows.as<int32_t>(),
                   .offsets = logical.offsets.as<int32_t>(),
                   .ids = outputs.ids.data,
                   .wide_ids = outputs.ids.dtype == DType::kI64,
                   .packed = outputs.packed.as<int32_t>(),
                   .status = launcher.status_word()});
}

}  // namespace

LayoutOptions LayoutOf(const Route::Options& options, const Route::Inputs& inputs) {
  LayoutOptions layout = options.layout.value_or(LayoutOptions{});
  if (layout.num_experts == 0) {
    const Gate gate = RouteGate(options, inputs);
    layout.num_experts = gate.router.shared_experts == 0 ? gate.experts - gate.router.zero_experts
                                                         : LogicalExperts(gate);
  }
  return layout;
}

Plan::Inputs RequireChoices(const Route::Options& options, const Route::Inputs& inputs,
                            bool with_weights, Route::Outputs& outputs, Launcher& launcher) {
  const Shape slots{inputs.logits.shape[0], options.router.top_k + options.router.shared_experts};
  launcher.Require(outputs.ids, DType::kI32, slots);
  if (with_weights) launcher.Require(outputs.weights, DType::kF32, slots);
  return {.ids = outputs.ids, .weights = outputs.weights, .expert_map = inputs.expert_map};
}

}  // namespace internal

absl::StatusOr<Route::Outputs> Route::Describe(const Options& options, const Inputs& inputs) {
  MOED_RETURN_IF_ERROR(internal::CheckGate(options.router, inputs.logits, inputs.expert_scales));
  const internal::Gate gate = internal::RouteGate(options, inputs);
  MOED_RETURN_IF_ERROR(internal::CheckSelection(gate, inputs));
  MOED_RETURN_IF_ERROR(internal::CheckReplicas(gate, inputs.replicas));
  MOED_RETURN_IF_ERROR(internal::CheckLosses(gate, options.losses, inputs.total_counts));
  if (options.ids_dtype != DType::kI32 && options.ids_dtype != DType::kI64) {
    return internal::Invalid("ids_dtype", "is ", internal::Name(options.ids_dtype),
                             "; expected I32 or I64");
  }

  Outputs outputs;
  const Shape slots{gate.tokens, gate.slots};
  const int64_t experts = internal::LogicalExperts(gate);
  outputs.ids = Tensor(options.ids_dtype, slots);
  outputs.weights = Tensor(DType::kF32, slots);
  if (options.router.zero_experts > 0)
    outputs.residual_weights = Tensor(DType::kF32, {gate.tokens});
  outputs.packed = Tensor(DType::kI32, slots);
  outputs.dense_weights = Tensor(DType::kF32, {gate.tokens, experts});
  outputs.mask = Tensor(DType::kBool, {gate.tokens, experts});
  outputs.expert_load = Tensor(DType::kI64, {experts});
  if (options.losses) {
    outputs.balance_loss = outputs.z_loss = Tensor(DType::kF32, {1});
    outputs.balance_counts = Tensor(DType::kI32, {options.losses->sequences, gate.experts});
  }
  if (!options.layout) {
    if (inputs.expert_map) return internal::Invalid("expert_map", "needs a layout");
    return outputs;
  }
  MOED_RETURN_IF_ERROR(internal::CheckLayoutFits(gate, *options.layout, inputs.replicas));
  const Plan::Inputs choices{
      .ids = outputs.ids, .weights = outputs.weights, .expert_map = inputs.expert_map};
  MOED_ASSIGN_OR_RETURN(static_cast<Plan::Outputs&>(outputs),
                        Plan::Describe({internal::LayoutOf(options, inputs)}, choices));
  return outputs;
}

void Route::Trim(const Options& options, int64_t num_rows, Outputs& outputs) {
  Plan::Trim({options.layout.value_or(LayoutOptions{})}, num_rows, outputs);
}

void Route::Enqueue(const Options& options, const Inputs& inputs, Outputs outputs,
                    internal::Launcher& launcher) {
  const bool plans = internal::WantsAny(outputs);
  const LayoutOptions layout = internal::LayoutOf(options, inputs);
  Plan::Inputs choices;
  if (plans || inputs.replicas || internal::CountsOwnChoices(options, inputs, outputs)) {
    choices = internal::RequireChoices(options, inputs, layout.drop == Drop::kLightest, outputs,
                                       launcher);
  }

  internal::SelectStage select{internal::RouteGate(options, inputs)};
  select.bias = internal::Floats(inputs.bias);
  select.forced_ids = internal::Indices(inputs.forced_ids);
  select.padding = internal::PaddingOf(inputs);
  select.ids = outputs.ids.as<void>();
  select.wide_ids = outputs.ids.dtype == DType::kI64;
  select.weights = outputs.weights.as<float>();
  select.residual_weights = outputs.residual_weights.as<float>();
  select.packed = outputs.packed.as<int32_t>();
  select.dense_weights = outputs.dense_weights.as<float>();
  select.mask = outputs.mask.as<uint8_t>();
  select.expert_load = outputs.expert_load.as<int64_t>();
  launcher.Launch(select);

  if (options.losses) internal::EnqueueLosses(options, inputs, outputs, launcher);
  if (inputs.replicas) internal::EnqueueReplicas(options, inputs, outputs, launcher);
  if (plans) Plan::Enqueue({layout}, choices, static_cast<Plan::Outputs&>(outputs), launcher);
}

}  // namespace moed
