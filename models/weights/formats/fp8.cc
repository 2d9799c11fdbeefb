// E4M3 weights, with a scale for each block of 128 x 128, for each row, or for the tensor.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/host_device.h"
#include "moed/models/weights/formats/planners.h"

namespace moed::internal {
namespace {

// The shape of one expert's scales.
std::vector<int64_t> OwnShape(const IndexedTensor& scales, const MatrixSource& source) {
  const bool stacked = source.stacked > 0 && !scales.shape.empty();
  return {scales.shape.begin() + (stacked ? 1 : 0), scales.shape.end()};
}

Tensor PlanBlockScales(LayerBuilder& builder, const MatrixSource& source, Naming naming) {
  if (source.halves && source.out / 2 % kFp8Block != 0) {
    builder.Reject(Naming().Of(source),
                   absl::StrCat("holds gate and up in FP8, but their ", source.out / 2,
                                " rows each do not fill blocks of 128"));
  }
  const std::vector<int64_t> blocks = Fp8ScalesShape(source);
  const Component scales =
      LikeWeights(source, naming, {"F32", "BF16", "F16", "F8_E8M0", "U8"}, blocks[0], blocks[1]);
  return Gather(builder, source, scales, DType::kF32, blocks, WidenToF32);
}

Tensor PlanUnitScales(LayerBuilder& builder, const MatrixSource& source) {
  const Tensor ones = AllocateStack(builder, source, DType::kF32, Fp8ScalesShape(source));
  if (ones.bytes() == 0) return ones;
  FillStack(builder, {{.rows = ones.shape[0], .dtype = DType::kU8}}, ones,
            [each = ones.shape[1] * ones.shape[2]](const Piece& piece) {
              return piece.WriteRows(std::vector(piece.rows * each, 1.0F));
            });
  return ones;
}

}  // namespace

std::vector<int64_t> Fp8ScalesShape(const MatrixSource& source) {
  const int halves = source.halves ? 2 : 1;
  return {halves * CeilDiv(source.out / halves, kFp8Block), CeilDiv(source.in, kFp8Block)};
}

ExpertMatrices PlanFp8(LayerBuilder& builder, const MatrixSource& source) {
  ExpertMatrices matrices = {Gather(builder, source,
                                    LikeWeights(source, {}, {"F8_E4M3"}, source.out, source.in),
                                    DType::kF8E4M3, {source.out, source.in})};
  const Naming naming = ScaleNaming(builder, source);
  const IndexedTensor* scales = builder.Find(naming.Of(source));
  if (scales != nullptr && !builder.quantization().fp8_blocks) {
    const std::vector<int64_t> shape = OwnShape(*scales, source);
    std::vector<int64_t> sizes = shape;
    std::erase(sizes, 1);
    if (sizes.empty() && StoredDtype(scales->dtype) != DType::kU8) {
      matrices.scales = GatherScalars(builder, source, naming, Fp8ScalesShape(source));
      return matrices;
    }
    if (sizes == std::vector{source.out} && shape.size() <= 2) {
      matrices.row_scales = Gather(builder, source, {naming, FloatDtypes(), shape}, DType::kF32,
                                   {source.out}, WidenToF32);
      matrices.scales = PlanUnitScales(builder, source);
      return matrices;
    }
    if (shape.size() == 2 && shape[source.transposed ? 1 : 0] == source.out && source.out > 1) {
      builder.Reject(naming.Of(source),
                     "has a scale for each group of a row, as MXFP8 has; moed reads FP8 with one "
                     "for each row, each block of 128 x 128, or the tensor");
    }
  }
  matrices.scales = PlanBlockScales(builder, source, naming);
  return matrices;
}

}  // namespace moed::internal
