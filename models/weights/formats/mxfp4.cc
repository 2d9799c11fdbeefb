// MXFP4 as gpt-oss, DeepSeek-V4, compressed-tensors and ModelOpt store it. Their bytes are the
// same.
#include "moed/models/weights/formats/planners.h"

namespace moed::internal {

ExpertMatrices PlanMxfp4Blocks(LayerBuilder& builder, const MatrixSource& source) {
  if (!CheckPackedRows(builder, source, {}, "MXFP4", kMxfp4Block)) return {};
  const std::vector<int64_t> blocks = {source.out, source.in / kMxfp4Block};
  const std::vector<int64_t> bytes = {source.out, source.in / kMxfp4Block, kMxfp4Block / 2};
  return {Gather(builder, source, {{"_blocks"}, {"U8"}, bytes}, DType::kU8, bytes),
          Gather(builder, source, {{"_scales"}, {"U8", "F8_E8M0"}, blocks}, DType::kU8, blocks)};
}

ExpertMatrices PlanMxfp4(LayerBuilder& builder, const MatrixSource& source, Naming values) {
  if (!CheckPackedRows(builder, source, values, "MXFP4", kMxfp4Block)) return {};
  const int64_t blocks = source.in / kMxfp4Block;
  const Naming scales = ScaleNaming(builder, source);
  return {
      Gather(builder, source, LikeWeights(source, values, {"I8", "U8"}, source.out, source.in / 2),
             DType::kU8, {source.out, blocks, kMxfp4Block / 2}),
      Gather(builder, source, LikeWeights(source, scales, {"U8", "F8_E8M0"}, source.out, blocks),
             DType::kU8, {source.out, blocks})};
}

}  // namespace moed::internal
