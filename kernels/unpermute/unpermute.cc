#include "moed/kernels/unpermute/unpermute.h"

#include "moed/kernels/rows/rows.h"
#include "moed/kernels/unpermute/unpermute_internal.h"
#include "moed/kernels/unpermute/unpermute_stages.h"

namespace moed {
namespace internal {
namespace {

GatheredRows RowsOf(const RowMap& map, const Tensor& y) {
  return {.map = map, .y = y.data, .dtype = y.dtype, .width = static_cast<int>(y.shape[1])};
}

absl::Status CheckUnpermute(const Unpermute::Inputs& inputs) {
  MOED_RETURN_IF_ERROR(CheckRequired("y", inputs.y, kFloats, {kRowAxis, kWidthAxis}));
  MOED_RETURN_IF_ERROR(CheckSlotRows(inputs.slot_rows, kTokenAxis));
  const Shape& slots = inputs.slot_rows.shape;
  const Axis tokens = SameAs("slot_rows", slots[0], "tokens");
  MOED_RETURN_IF_ERROR(CheckPerSlot("weights", inputs.weights, kFloats, "slot_rows", slots));
  MOED_RETURN_IF_ERROR(CheckOptional("residual", inputs.residual, kFloats,
                                     {tokens, SameAs("y", inputs.y.shape[1], "columns")}));
  if (inputs.residual_weights && !inputs.residual) {
    return Invalid("residual", "is missing, so residual_weights would add nothing");
  }
  return CheckOptional("residual_weights", inputs.residual_weights, kFloats, {tokens});
}

}  // namespace

void EnqueueDots(const RowMap& map, const Tensor& x, const Tensor& y, const Tensor& row_addends,
                 const Tensor& dots, Launcher& launcher) {
  launcher.Launch(
      DotStage{RowsOf(map, y), x.as<const void>(), Floats(row_addends), dots.as<float>()});
}

}  // namespace internal

absl::StatusOr<Unpermute::Outputs> Unpermute::Describe(const Options& options,
                                                       const Inputs& inputs) {
  MOED_RETURN_IF_ERROR(internal::CheckUnpermute(inputs));
  const DType dtype = options.x_dtype == DType::kNone ? inputs.y.dtype : options.x_dtype;
  if (dtype != inputs.y.dtype && dtype != DType::kF32) {
    return internal::Invalid("x_dtype", "is ", internal::Name(dtype), "; expected F32 or y's ",
                             internal::Name(inputs.y.dtype));
  }
  return Outputs{.x = Tensor(dtype, {inputs.slot_rows.shape[0], inputs.y.shape[1]})};
}

void Unpermute::Enqueue(const Options& /*options*/, const Inputs& inputs, const Outputs& outputs,
                        internal::Launcher& launcher) {
  if (!outputs.x) return;
  internal::RowMap map = internal::MapOf(inputs.slot_rows, inputs.y.shape[0], launcher);
  map.weights = internal::Floats(inputs.weights);
  launcher.Launch(internal::CombineStage{
      internal::RowsOf(map, inputs.y), internal::Floats(inputs.residual),
      internal::Floats(inputs.residual_weights), outputs.x.data, outputs.x.dtype});
}

}  // namespace moed
