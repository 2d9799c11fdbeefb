// NVFP4 as compressed-tensors and ModelOpt store it. The first divides by its global scale, and the
// second multiplies. Gate and up need not share theirs, so it becomes a scale for each row.
#include "moed/models/weights/formats/planners.h"

namespace moed::internal {

ExpertMatrices PlanNvfp4(LayerBuilder& builder, const MatrixSource& source, Naming values) {
  if (!CheckPackedRows(builder, source, values, "NVFP4", kNvfp4Block)) return {};
  const int64_t blocks = source.in / kNvfp4Block;
  const Naming scales = ScaleNaming(builder, source);
  const bool divides = values.Of(source) == kPacked.Of(source);
  const Naming global =
      divides ? Naming{"_global_scale"} : Naming{"_weight_scale_2", ".weight_scale_2"};
  return {.values = Gather(builder, source,
                           LikeWeights(source, values, {"U8"}, source.out, source.in / 2),
                           DType::kU8, {source.out, blocks, kNvfp4Block / 2}),
          .scales =
              Gather(builder, source, LikeWeights(source, scales, {"F8_E4M3"}, source.out, blocks),
                     DType::kF8E4M3, {source.out, blocks}),
          .row_scales = GatherScalars(builder, source, global, {source.out}, divides)};
}

}  // namespace moed::internal
