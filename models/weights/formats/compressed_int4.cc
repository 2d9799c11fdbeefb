// The pack-quantized format of compressed-tensors, which the kernels take as it is.
#include "moed/models/weights/formats/int4_parts.h"

namespace moed::internal {

ExpertMatrices PlanCompressedInt4(LayerBuilder& builder, const MatrixSource& source) {
  constexpr Naming kGroupIndex = {"_g_idx"};
  constexpr Naming kZeroPoints = {"_zero_point"};
  Int4Parts parts(builder, source, {.values = kPacked, .scales = {"_scale"}});
  if (!builder.status().ok()) return {};
  const QuantizationConfig& config = builder.quantization();
  const bool ordered = config.activation_order || HasComponent(builder, source, kGroupIndex);
  ExpertMatrices matrices;
  parts.PlanValues(ordered ? std::optional(kGroupIndex) : std::nullopt, ordered, matrices);
  matrices.scales = parts.PlanScales();
  if (config.zero_points || HasComponent(builder, source, kZeroPoints)) {
    matrices.zero_points = parts.PlanZeroPoints(kZeroPoints);
  }
  LeaveComponent(builder, source, {"_shape"});  // the other shapes have been checked
  return matrices;
}

}  // namespace moed::internal
