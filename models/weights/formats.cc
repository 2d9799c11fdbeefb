#include "moed/models/weights/formats.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "moed/models/weights/formats/planners.h"

namespace moed::internal {
namespace {

constexpr Naming kBias = {"_bias", ".bias"};
// These say how an engine may round the activations, and leave the weights as they are.
constexpr Naming kActivationScales[] = {{"_input_scale", ".input_scale"},
                                        {"_input_global_scale", ".input_global_scale"},
                                        {"_input_zero_point", ".input_zero_point"},
                                        {"_activation_scale", ".activation_scale"},
                                        {"_output_scale", ".output_scale"}};

// Bytes of two E2M1 values each.
ExpertMatrices PlanFp4(LayerBuilder& builder, const MatrixSource& source, Naming values) {
  const IndexedTensor* scales = builder.Find(ScaleNaming(builder, source).Of(source));
  if (scales != nullptr && scales->dtype == "F8_E4M3") return PlanNvfp4(builder, source, values);
  if (scales == nullptr || scales->dtype == "U8" || scales->dtype == "F8_E8M0") {
    return PlanMxfp4(builder, source, values);
  }
  builder.Reject(values.Of(source),
                 absl::StrCat("holds bytes with ", scales->dtype,
                              " scales, as INT8 and ModelOpt's INT4 do, which moed does not read"));
  return {};
}

ExpertMatrices PlanFloats(LayerBuilder& builder, const MatrixSource& source, DType dtype,
                          LoadFormat quantize) {
  const std::vector<StoredMatrix> floats =
      Locate(builder, source, LikeWeights(source, {}, {NameOf(dtype)}, source.out, source.in));
  if (quantize == LoadFormat::kFp8) return PlanRoundedToFp8(builder, source, floats);
  if (quantize == LoadFormat::kInt4) return PlanRoundedToInt4(builder, source, floats);
  const Tensor values = AllocateStack(builder, source, dtype, {source.out, source.in});
  FillStack(builder, floats, values);
  return {values};
}

ExpertMatrices PlanQuantized(LayerBuilder& builder, const MatrixSource& source) {
  if (const IndexedTensor* values = builder.Find(Naming().Of(source))) {
    if (values->dtype == "F8_E4M3") return PlanFp8(builder, source);
    if (values->dtype == "I8" || values->dtype == "U8") return PlanFp4(builder, source, {});
    builder.Reject(Naming().Of(source),
                   absl::StrCat("is ", values->dtype,
                                ", expected BF16, F16, F32, FP8 (F8_E4M3), MXFP4 or NVFP4"));
    return {};
  }
  if (const IndexedTensor* packed = builder.Find(kPacked.Of(source))) {
    return packed->dtype == "U8" ? PlanFp4(builder, source, kPacked)
                                 : PlanCompressedInt4(builder, source);
  }
  if (!HasComponent(builder, source, kQweight)) return PlanMxfp4Blocks(builder, source);
  switch (builder.quantization().packing) {
    case Packing::kGptq:
    case Packing::kGptqV2:
      return PlanGptq(builder, source);
    case Packing::kAwq:
      return PlanAwq(builder, source);
    case Packing::kUnknown:
      break;
  }
  builder.Reject(kQweight.Of(source), "is packed, but no config says whether by GPTQ or by AWQ");
  return {};
}

ExpertMatrices PlanWeights(LayerBuilder& builder, const MatrixSource& source, LoadFormat quantize) {
  const std::string name = Naming().Of(source);
  const IndexedTensor* first = builder.Find(name);
  // A missing tensor is reported where it is taken.
  if (!HasWeights(builder, name)) return PlanFloats(builder, source, DType::kBF16, quantize);
  if (first != nullptr && std::ranges::count(FloatDtypes(), first->dtype) > 0) {
    return PlanFloats(builder, source, StoredDtype(first->dtype), quantize);
  }
  const ExpertMatrices matrices = PlanQuantized(builder, source);
  for (const Naming& naming : kActivationScales) LeaveComponent(builder, source, naming);
  if (quantize != LoadFormat::kAsStored) {
    builder.Reject(name, absl::StrCat("is already ", FormatName(matrices),
                                      ", but quantize takes only BF16, F16 or F32 experts"));
  }
  return matrices;
}

}  // namespace

// DeepSeek-V4 calls `scale` what other block FP8 models call `weight_scale_inv`.
Naming ScaleNaming(const LayerBuilder& builder, const MatrixSource& source) {
  for (const Naming naming : {Naming{"_scale_inv"}, Naming{"_scale_inv", ".scale"},
                              Naming{"_scale"}, Naming{"_weight_scale"}}) {
    if (HasComponent(builder, source, naming)) return naming;
  }
  return {builder.quantization().fp8_blocks ? "_scale_inv" : "_scale"};
}

bool CheckPackedRows(LayerBuilder& builder, const MatrixSource& source, Naming values,
                     const char* format, int block) {
  if (source.in % block != 0) {
    builder.Reject(values.Of(source), absl::StrCat("is ", format, ", but its rows of ", source.in,
                                                   " values do not fill blocks of ", block));
  }
  return builder.status().ok();
}

absl::StatusOr<std::vector<float>> FiniteWeights(const Piece& piece) {
  std::vector<float> weights = piece.Widened();
  int finite = 1;
  for (const float weight : weights) finite &= static_cast<int>(std::isfinite(weight));
  if (finite != 0) return weights;
  return piece.matrix.Problem("holds a NaN or an infinity, and so cannot be quantized");
}

bool HasWeights(const LayerBuilder& builder, const std::string& name) {
  return std::ranges::any_of(
      std::array{Naming(), Naming{"_blocks"}, Naming{"_scales"}, kPacked, kQweight},
      [&](const Naming& naming) { return builder.Find(naming.Of(name)) != nullptr; });
}

ExpertMatrices PlanMatrices(LayerBuilder& builder, const MatrixSource& source,
                            LoadFormat quantize) {
  ExpertMatrices matrices = PlanWeights(builder, source, quantize);
  // AutoGPTQ gives a bias of zeros to each matrix that has none.
  if (source.bias ||
      (HasComponent(builder, source, kQweight) && HasComponent(builder, source, kBias))) {
    matrices.bias = Gather(builder, source, {kBias, FloatDtypes(), {source.out}}, DType::kF32,
                           {source.out}, WidenToF32);
  }
  return matrices;
}

std::string FormatName(const ExpertMatrices& matrices) {
  switch (matrices.format()) {
    case WeightFormat::kFp8:
      return "fp8";
    case WeightFormat::kMxfp4:
      return "mxfp4";
    case WeightFormat::kNvfp4:
      return "nvfp4";
    case WeightFormat::kInt4:
      return "int4";
    case WeightFormat::kFloats:
      break;
  }
  return absl::AsciiStrToLower(std::string(NameOf(matrices.values.dtype)));
}

}  // namespace moed::internal
