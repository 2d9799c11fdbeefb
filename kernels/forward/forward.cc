#include "moed/kernels/forward/forward.h"

#include "moed/kernels/core/check.h"
#include "moed/kernels/experts/experts_internal.h"
#include "moed/kernels/forward/forward_stages.h"
#include "moed/kernels/route/route.h"
#include "moed/kernels/unpermute/unpermute.h"

namespace moed {
namespace internal {
namespace {

int ExpertsHeld(const LayerWeights& layer) {
  const Tensor& stack = layer.experts.gate_up.values;
  return stack ? static_cast<int>(stack.shape[0]) : 0;
}

bool HasAny(const ExpertWeights& weights) {
  bool any = false;
  ExpertWeights::Visit(weights, [&](auto, const Tensor& part, Role) { any = any || part; });
  return any;
}

Route::Inputs RouteInputsOf(const LayerWeights& layer, const Tensor& logits) {
  return {.logits = logits, .bias = layer.score_bias, .expert_scales = layer.expert_scales};
}

absl::Status CheckSharedExpert(const LayerOptions& options, const LayerWeights& layer,
                               int64_t hidden) {
  if (!layer.shared_gate && !HasAny(layer.shared)) return absl::OkStatus();
  MOED_RETURN_IF_ERROR(CheckExperts("shared_", options.shared, layer.shared, hidden));
  if (const int64_t count = layer.shared.gate_up.values.shape[0]; count != 1) {
    return Invalid("shared_gate_up", "holds ", count, " experts; expected them joined into one");
  }
  if (options.router.zero_experts > 0) {
    return Invalid("router.zero_experts", "cannot go with a shared expert");
  }
  return CheckOptional("shared_gate", layer.shared_gate, kFloats,
                       {{"rows", 1, 1}, SameAs("x", hidden, "columns")});
}

absl::Status CheckLayer(const LayerOptions& options, const LayerWeights& layer, int64_t hidden) {
  MOED_RETURN_IF_ERROR(CheckOptional("expert_map", layer.expert_map, Only(DType::kI32),
                                     {{"experts", 1, kMaxExperts}}));
  if (layer.expert_map && options.experts.first_expert != 0) {
    return Invalid("expert_map", "cannot go with first_expert");
  }
  if (!layer.expert_map || HasAny(layer.experts)) {
    MOED_RETURN_IF_ERROR(CheckExperts("", options.experts, layer.experts, hidden));
  }
  const RouterOptions& router = options.router;
  MOED_RETURN_IF_ERROR(CheckRange("router.shared_experts", router.shared_experts, 0, 0));
  MOED_RETURN_IF_ERROR(CheckRange("router.zero_experts", router.zero_experts, 0, kMaxExperts));
  if (router.zero_experts > 0 && options.experts.first_expert != 0) {
    return Invalid("router.zero_experts", "cannot go with first_expert");
  }
  return CheckSharedExpert(options, layer, hidden);
}

// A gate for other experts than the layer holds would drop choices without a word.
absl::StatusOr<Route::Outputs> DescribeChoices(const LayerOptions& options,
                                               const LayerWeights& layer, const Tensor& x) {
  if (!layer.gate) return Invalid("ids", "is missing, and the layer has no gate to choose with");
  if (options.experts.first_expert != 0) {
    return Invalid("first_expert",
                   "needs ids and weights, since the gate chooses among all experts");
  }
  const int64_t experts = layer.expert_map ? layer.expert_map.shape[0]
                                           : ExpertsHeld(layer) + options.router.zero_experts;
  const Axis per_expert = SameAs("the layer", experts, "experts");
  MOED_RETURN_IF_ERROR(
      CheckRequired("gate", layer.gate, kFloats, {per_expert, SameAs("x", x.shape[1], "columns")}));
  MOED_RETURN_IF_ERROR(CheckOptional("gate_bias", layer.gate_bias, kFloats, {per_expert}));
  MOED_RETURN_IF_ERROR(CheckOptional("score_bias", layer.score_bias, kFloats, {per_expert}));
  return Route::Describe({.router = options.router},
                         RouteInputsOf(layer, Tensor(DType::kF32, {x.shape[0], experts})));
}

Tensor EnqueueGate(const Tensor& matrix, const Tensor& bias, Finish finish, const Operand& x,
                   Launcher& launcher) {
  Tensor result;
  launcher.Require(result, DType::kF32, {x.rows, matrix.shape[0]});
  launcher.Launch(GateStage{{.matrices = {.values = matrix.data,
                                          .dtype = matrix.dtype,
                                          .bias = Floats(bias),
                                          .outputs = static_cast<int>(matrix.shape[0]),
                                          .inputs = x.width},
                             .source = x,
                             .rows = x.rows,
                             .finish = finish,
                             .target = result.data}});
  return result;
}

void EnqueueChoices(const RouterOptions& router, const LayerWeights& layer, const Operand& x,
                    Forward::Outputs& outputs, Launcher& launcher) {
  const Tensor logits = EnqueueGate(layer.gate, layer.gate_bias, Finish::kNone, x, launcher);
  launcher.Require(outputs.ids, DType::kI32, {x.rows, router.top_k});
  launcher.Require(outputs.weights, DType::kF32, {x.rows, router.top_k});
  Route::Outputs routed;
  routed.ids = outputs.ids;
  routed.weights = outputs.weights;
  Route::Enqueue({.router = router}, RouteInputsOf(layer, logits), routed, launcher);
}

Tensor EnqueueMappedIds(const Tensor& ids, const Tensor& map, int places, Launcher& launcher) {
  Tensor mapped;
  launcher.Require(mapped, DType::kI32, ids.shape);
  launcher.Launch(MapIdsStage{.ids = Indices(ids),
                              .slots = ids.shape.elements(),
                              .map = map.as<int32_t>(),
                              .map_size = static_cast<int>(map.shape[0]),
                              .places = places,
                              .mapped = mapped.as<int32_t>()});
  return mapped;
}

// The answer of a layer that holds no routed expert. A map to no places leaves no slot a row.
void EnqueueResidualAlone(const Forward::Inputs& inputs, const Residual& residual,
                          const Tensor& answer, Launcher& launcher) {
  const DType dtype = inputs.x.dtype == DType::kBF16 ? DType::kBF16 : DType::kF32;
  const Unpermute::Inputs terms{
      .y = Tensor(dtype, {0, inputs.x.shape[1]}),
      .slot_rows = EnqueueMappedIds(inputs.ids, inputs.layer.expert_map, /*places=*/0, launcher),
      .residual = residual.rows,
      .residual_weights = residual.weights};
  Unpermute::Enqueue({}, terms, {answer}, launcher);
}

// The zero experts answer with x itself, and the shared expert with its own result.
Residual EnqueueResidual(const Forward::Options& options, const Forward::Inputs& inputs,
                         const Operand& x, Launcher& launcher) {
  const LayerWeights& layer = inputs.layer;
  Residual residual;
  if (const int zero_experts = options.layer.router.zero_experts; zero_experts > 0) {
    residual.rows = inputs.x;
    launcher.Require(residual.weights, DType::kF32, {x.rows});
    launcher.Launch(ZeroWeightsStage{.ids = Indices(inputs.ids),
                                     .weights = Floats(inputs.weights),
                                     .tokens = x.rows,
                                     .slots_per_token = static_cast<int>(inputs.ids.shape[1]),
                                     .first_id = ExpertsHeld(layer),
                                     .end_id = ExpertsHeld(layer) + zero_experts,
                                     .sums = residual.weights.as<float>()});
  } else if (layer.shared.gate_up.values && !options.routed_only) {
    residual.rows = EnqueueDenseExpert(options.layer.shared, layer.shared, x, launcher);
    if (layer.shared_gate) {
      residual.weights = EnqueueGate(layer.shared_gate, {}, Finish::kSigmoid, x, launcher);
    }
  }
  return residual;
}

}  // namespace
}  // namespace internal

absl::StatusOr<Forward::Outputs> Forward::Describe(const Options& options, const Inputs& inputs) {
  MOED_RETURN_IF_ERROR(internal::CheckTokens(inputs.x));
  MOED_RETURN_IF_ERROR(internal::CheckLayer(options.layer, inputs.layer, inputs.x.shape[1]));
  Outputs outputs;
  MOED_ASSIGN_OR_RETURN(outputs.x, internal::DescribeAnswer(inputs.x, options.x_dtype));
  if (inputs.ids || inputs.weights) {
    MOED_RETURN_IF_ERROR(internal::CheckChosen(inputs.x, inputs.ids, inputs.weights));
    return outputs;
  }
  MOED_ASSIGN_OR_RETURN(const Route::Outputs routed,
                        internal::DescribeChoices(options.layer, inputs.layer, inputs.x));
  outputs.ids = routed.ids;
  outputs.weights = routed.weights;
  return outputs;
}

void Forward::Enqueue(const Options& options, const Inputs& inputs, Outputs outputs,
                      internal::Launcher& launcher) {
  if (inputs.x.shape[0] == 0) return;
  const internal::Operand x = internal::EnqueueOperand(inputs.x, launcher);
  Inputs chosen = inputs;
  if (!inputs.ids) {
    internal::EnqueueChoices(options.layer.router, inputs.layer, x, outputs, launcher);
    chosen.ids = outputs.ids;
    chosen.weights = outputs.weights;
  }
  if (!outputs.x) return;
  const int held = internal::ExpertsHeld(inputs.layer);
  if (inputs.layer.expert_map) {
    chosen.ids = internal::EnqueueMappedIds(chosen.ids, inputs.layer.expert_map,
                                            held + options.layer.router.zero_experts, launcher);
  }
  const internal::Residual residual = internal::EnqueueResidual(options, chosen, x, launcher);
  if (held == 0) return internal::EnqueueResidualAlone(chosen, residual, outputs.x, launcher);
  internal::EnqueueRoutedExperts(options.layer.experts,
                                 {inputs.x, chosen.ids, chosen.weights, inputs.layer.experts}, x,
                                 residual, outputs.x, launcher);
}

}  // namespace moed
