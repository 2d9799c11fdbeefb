#include "moed/kernels/unpermute/unpermute_gradient.h"

#include "moed/kernels/rows/rows.h"
#include "moed/kernels/unpermute/unpermute_internal.h"

namespace moed {
namespace {

// The gradients of one weighted term of the sum: the rows, or the residual.
void EnqueueTerm(internal::RowMap map, const Tensor& grad_x, const Tensor& rows,
                 const Tensor& weights, const Tensor& grad_rows, const Tensor& grad_weights,
                 internal::Launcher& launcher) {
  if (grad_weights) internal::EnqueueDots(map, grad_x, rows, {}, grad_weights, launcher);
  if (!grad_rows) return;
  map.weights = internal::Floats(weights);
  map.weigh_input = static_cast<bool>(weights);
  internal::EnqueueScatter(map, grad_x, grad_rows, launcher);
}

}  // namespace

absl::StatusOr<UnpermuteGradient::Outputs> UnpermuteGradient::Describe(const Options& /*options*/,
                                                                       const Inputs& inputs) {
  using internal::SameAs;
  MOED_ASSIGN_OR_RETURN(const Unpermute::Outputs forward, Unpermute::Describe({}, inputs));
  const Tensor& x = forward.x;
  const internal::DTypes dtype = internal::Only(x.dtype);
  const internal::Axis tokens = SameAs("slot_rows", x.shape[0], "tokens");
  const internal::Axis columns = SameAs("y", x.shape[1], "columns");
  MOED_RETURN_IF_ERROR(internal::CheckRequired("grad_x", inputs.grad_x, dtype, {tokens, columns}));
  MOED_RETURN_IF_ERROR(
      internal::CheckOptional("residual", inputs.residual, dtype, {tokens, columns}));
  MOED_RETURN_IF_ERROR(internal::CheckOptional("row_tokens", inputs.row_tokens, internal::kIndices,
                                               {SameAs("y", inputs.y.shape[0], "rows")}));
  Outputs outputs{.grad_y = Tensor(x.dtype, inputs.y.shape)};
  if (inputs.weights) outputs.grad_weights = Tensor(DType::kF32, inputs.slot_rows.shape);
  if (inputs.residual) outputs.grad_residual = x;
  if (inputs.residual && inputs.residual_weights) {
    outputs.grad_residual_weights = Tensor(DType::kF32, {x.shape[0]});
  }
  return outputs;
}

void UnpermuteGradient::Enqueue(const Options& /*options*/, const Inputs& inputs,
                                const Outputs& outputs, internal::Launcher& launcher) {
  internal::RowMap map = internal::MapOf(inputs.slot_rows, inputs.y.shape[0], launcher);
  if (outputs.grad_y) internal::AddCallersRowTokens(inputs.row_tokens, map, launcher);
  EnqueueTerm(map, inputs.grad_x, inputs.y, inputs.weights, outputs.grad_y, outputs.grad_weights,
              launcher);
  EnqueueTerm({.tokens = map.tokens, .rows = map.tokens}, inputs.grad_x, inputs.residual,
              inputs.residual_weights, outputs.grad_residual, outputs.grad_residual_weights,
              launcher);
}

}  // namespace moed
