// GPTQ's tensors are those of compressed-tensors, transposed.
#include "moed/models/weights/formats/int4_parts.h"

namespace moed::internal {

ExpertMatrices PlanGptq(LayerBuilder& builder, const MatrixSource& source) {
  constexpr Naming kGroupIndex = {"_g_idx", ".g_idx"};
  const QuantizationConfig& config = builder.quantization();
  Int4Parts parts(builder, source,
                  {.values = kQweight,
                   .scales = {"_scales", ".scales"},
                   .groups_first = true,
                   .group_size = config.group_size});
  if (!builder.status().ok()) return {};
  const bool indexed = config.activation_order || HasComponent(builder, source, kGroupIndex);
  ExpertMatrices matrices;
  parts.PlanValues(indexed ? std::optional(kGroupIndex) : std::nullopt, config.activation_order,
                   matrices);
  matrices.scales = parts.PlanScales();
  // The first version stores each zero point less one. GPTQModel subtracts from the whole word, so
  // that a zero borrows from its neighbour.
  const uint32_t ones = config.packing == Packing::kGptq ? 0x11111111 : 0;
  matrices.zero_points = parts.PlanZeroPoints({"_qzeros", ".qzeros"}, kInOrder, ones);
  return matrices;
}

}  // namespace moed::internal
