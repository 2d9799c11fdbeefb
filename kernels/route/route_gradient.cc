#include "moed/kernels/route/route_gradient.h"

#include "moed/kernels/core/check.h"
#include "moed/kernels/route/losses.h"
#include "moed/kernels/route/route_internal.h"

namespace moed {
namespace internal {
namespace {

bool HasLossGradient(const RouteGradient::Inputs& inputs) {
  return inputs.grad_balance_loss || inputs.grad_z_loss;
}

absl::Status CheckLossGradients(const RouteGradient::Options& options,
                                const RouteGradient::Inputs& inputs) {
  const Gate gate = GateOf(options.router, inputs.logits, inputs.expert_scales);
  MOED_RETURN_IF_ERROR(CheckPadding(gate, inputs.active_tokens, inputs.padding_mask));
  MOED_RETURN_IF_ERROR(CheckLosses(gate, options.losses, inputs.total_counts));
  MOED_RETURN_IF_ERROR(CheckOptional("grad_z_loss", inputs.grad_z_loss, kFloats, {kOneValue}));
  if (inputs.grad_balance_loss && !inputs.total_counts) {
    return Invalid("total_counts", "is missing; with grad_balance_loss, expected the counts that ",
                   "the loss was made from");
  }
  return CheckOptional("grad_balance_loss", inputs.grad_balance_loss, kFloats, {kOneValue});
}

}  // namespace
}  // namespace internal

absl::StatusOr<RouteGradient::Outputs> RouteGradient::Describe(const Options& options,
                                                               const Inputs& inputs) {
  using internal::SameAs;
  const RouterOptions& router = options.router;
  MOED_RETURN_IF_ERROR(internal::CheckGate(router, inputs.logits, inputs.expert_scales));
  MOED_RETURN_IF_ERROR(internal::CheckLossGradients(options, inputs));
  Outputs outputs{.grad_logits = Tensor(DType::kF32, inputs.logits.shape)};
  if (!inputs.grad_weights && internal::HasLossGradient(inputs)) return outputs;
  const internal::Axis tokens = SameAs("logits", inputs.logits.shape[0], "tokens");
  const internal::Axis slots = SameAs("the router", router.top_k + router.shared_experts, "slots");
  MOED_RETURN_IF_ERROR(
      internal::CheckRequired("ids", inputs.ids, internal::kIndices, {tokens, slots}));
  MOED_RETURN_IF_ERROR(internal::CheckRequired("grad_weights", inputs.grad_weights,
                                               internal::kFloats, {tokens, slots}));
  return outputs;
}

void RouteGradient::Enqueue(const Options& options, const Inputs& inputs, const Outputs& outputs,
                            internal::Launcher& launcher) {
  if (!outputs.grad_logits) return;
  if (inputs.grad_weights) {
    launcher.Launch(internal::RouteGradientStage{
        internal::GateOf(options.router, inputs.logits, inputs.expert_scales),
        internal::Indices(inputs.ids), internal::Floats(inputs.grad_weights),
        outputs.grad_logits.as<float>()});
  }
  if (internal::HasLossGradient(inputs)) {
    internal::EnqueueLossGradient(options, inputs, outputs.grad_logits, launcher);
  }
}

}  // namespace moed
