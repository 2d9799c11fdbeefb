#include "moed/kernels/permute/permute_gradient.h"

#include "moed/kernels/rows/rows.h"
#include "moed/kernels/unpermute/unpermute.h"
#include "moed/kernels/unpermute/unpermute_internal.h"

namespace moed {

absl::StatusOr<PermuteGradient::Outputs> PermuteGradient::Describe(const Options& options,
                                                                   const Inputs& inputs) {
  using internal::kFloats;
  using internal::SameAs;
  const Tensor& grad_y = inputs.grad_y;
  MOED_RETURN_IF_ERROR(internal::CheckRequired("grad_y", grad_y, kFloats,
                                               {internal::kRowAxis, internal::kWidthAxis}));
  MOED_RETURN_IF_ERROR(internal::CheckOptional("grad_row_weights", inputs.grad_row_weights, kFloats,
                                               {SameAs("grad_y", grad_y.shape[0], "rows")}));
  MOED_RETURN_IF_ERROR(CheckSlotRows(inputs.slot_rows, internal::kTokenAxis));
  const Shape& slots = inputs.slot_rows.shape;
  if (options.weigh_input) {
    const internal::Axis tokens = SameAs("slot_rows", slots[0], "tokens");
    MOED_RETURN_IF_ERROR(
        internal::CheckRequired("x", inputs.x, internal::Only(grad_y.dtype),
                                {tokens, SameAs("grad_y", grad_y.shape[1], "columns")}));
    MOED_RETURN_IF_ERROR(internal::CheckRequired("weights", inputs.weights, kFloats,
                                                 {tokens, SameAs("slot_rows", slots[1], "slots")}));
  }
  Outputs outputs{.grad_x = Tensor(grad_y.dtype, {slots[0], grad_y.shape[1]})};
  if (options.weigh_input || inputs.grad_row_weights) {
    outputs.grad_weights = Tensor(DType::kF32, slots);
  }
  return outputs;
}

void PermuteGradient::Enqueue(const Options& options, const Inputs& inputs, const Outputs& outputs,
                              internal::Launcher& launcher) {
  const Unpermute::Inputs sum{.y = inputs.grad_y,
                              .slot_rows = inputs.slot_rows,
                              .weights = options.weigh_input ? inputs.weights : Tensor()};
  Unpermute::Enqueue({}, sum, {.x = outputs.grad_x}, launcher);
  if (!outputs.grad_weights) return;
  internal::EnqueueDots(internal::MapOf(inputs.slot_rows, inputs.grad_y.shape[0], launcher),
                        options.weigh_input ? inputs.x : Tensor(), inputs.grad_y,
                        inputs.grad_row_weights, outputs.grad_weights, launcher);
}

}  // namespace moed
