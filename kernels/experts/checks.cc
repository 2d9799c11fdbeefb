#include <cfloat>
#include <string>

#include "moed/kernels/core/check.h"
#include "moed/kernels/experts/experts_internal.h"

namespace moed::internal {
namespace {

constexpr Axis kExpertAxis{"experts", 1, kMaxExperts};

// The sizes that a stack of matrices must have.
struct StackAxes {
  Axis experts;
  Axis outputs;
  Axis inputs;
  int halves = 1;
};

int64_t OutputsOf(const Tensor& values, bool transposed) {
  return values.shape[transposed ? 2 : 1];
}

absl::Status CheckWholeBlocks(const std::string& name, const char* format, int block,
                              const Axis& inputs) {
  if (inputs.least % block == 0) return absl::OkStatus();
  return Invalid(name, "is ", format, ", which takes its inputs in blocks of ", block, ", but ",
                 inputs.source, " has ", inputs.least, " ", inputs.name);
}

absl::Status CheckFp4(const std::string& name, const ExpertMatrices& matrices,
                      const StackAxes& axes) {
  const bool mx = matrices.format() == WeightFormat::kMxfp4;
  const int block = mx ? kMxfp4Block : kNvfp4Block;
  MOED_RETURN_IF_ERROR(CheckWholeBlocks(name, mx ? "MXFP4" : "NVFP4", block, axes.inputs));
  const Axis blocks =
      SameAs(axes.inputs.source, axes.inputs.least / block, mx ? "blocks of 32" : "blocks of 16");
  const Tensor& values = matrices.values;
  MOED_RETURN_IF_ERROR(
      CheckRequired(name, values, Only(DType::kU8),
                    {axes.experts, axes.outputs, blocks, {"bytes", block / 2, block / 2}}));
  return CheckRequired(name + "_scales", matrices.scales, Only(DType::kU8) | Only(DType::kF8E4M3),
                       {SameAs(name.c_str(), values.shape[0], "experts"),
                        SameAs(name.c_str(), values.shape[1], "outputs"), blocks});
}

absl::Status CheckInt4(const std::string& name, const ExpertMatrices& matrices,
                       const StackAxes& axes) {
  MOED_RETURN_IF_ERROR(CheckWholeBlocks(name, "INT4", kLeastInt4Group, axes.inputs));
  const int64_t inputs = axes.inputs.least;
  MOED_RETURN_IF_ERROR(CheckRequired(
      name, matrices.values, Only(DType::kI32),
      {axes.experts, axes.outputs, SameAs(axes.inputs.source, inputs / 8, "words of 8 inputs")}));
  const Axis experts = SameAs(name.c_str(), matrices.values.shape[0], "experts");
  const Axis outputs = SameAs(name.c_str(), matrices.values.shape[1], "outputs");
  const std::string scales = name + "_scales";
  const int64_t most_groups = inputs / kLeastInt4Group;
  MOED_RETURN_IF_ERROR(CheckRequired(scales, matrices.scales, kFloats,
                                     {experts, outputs, {"groups", 1, most_groups}}));
  const int64_t groups = matrices.scales.shape[2];
  if (most_groups % groups != 0) {
    return Invalid(scales, "has ", groups, " groups; expected each to hold the same multiple of ",
                   kLeastInt4Group, " of the ", inputs, " inputs");
  }
  MOED_RETURN_IF_ERROR(CheckOptional(name + "_zero_points", matrices.zero_points, Only(DType::kU8),
                                     {experts, outputs, SameAs(scales.c_str(), groups, "groups")}));
  return CheckOptional(name + "_order", matrices.order, Only(DType::kI32),
                       {experts, {"matrices", axes.halves, axes.halves}, axes.inputs});
}

absl::Status CheckFp8Scales(const std::string& name, const ExpertMatrices& matrices, int halves) {
  const Shape& shape = matrices.values.shape;
  return CheckRequired(
      name + "_scales", matrices.scales, Only(DType::kF32),
      {SameAs(name.c_str(), shape[0], "experts"),
       SameAs(name.c_str(), halves * CeilDiv(shape[1] / halves, kFp8Block), "blocks of outputs"),
       SameAs(name.c_str(), CeilDiv(shape[2], kFp8Block), "blocks of inputs")});
}

absl::Status CheckValues(const std::string& name, const ExpertMatrices& matrices,
                         const StackAxes& axes, bool transposed) {
  const Tensor& values = matrices.values;
  if (transposed) {
    MOED_RETURN_IF_ERROR(
        CheckRequired(name, values, kFloats, {axes.experts, axes.inputs, axes.outputs}));
  } else if (values.dtype == DType::kU8) {
    return CheckFp4(name, matrices, axes);
  } else if (values.dtype == DType::kI32) {
    return CheckInt4(name, matrices, axes);
  } else {
    MOED_RETURN_IF_ERROR(CheckRequired(
        name, values, kFloats | Only(DType::kF8E4M3) | Only(DType::kU8) | Only(DType::kI32),
        {axes.experts, axes.outputs, axes.inputs}));
  }
  if (values.dtype == DType::kF8E4M3) return CheckFp8Scales(name, matrices, axes.halves);
  if (!matrices.scales) return absl::OkStatus();
  return Invalid(name + "_scales", "is given, but ", name, " is ", Name(values.dtype),
                 ", which has no scales");
}

absl::Status CheckStack(const std::string& name, const ExpertMatrices& matrices,
                        const StackAxes& axes, bool transposed) {
  MOED_RETURN_IF_ERROR(CheckValues(name, matrices, axes, transposed));
  if (matrices.format() != WeightFormat::kInt4 && (matrices.zero_points || matrices.order)) {
    return Invalid(name + (matrices.order ? "_order" : "_zero_points"), "is given, but ", name,
                   " is ", Name(matrices.values.dtype), " and not INT4");
  }
  const Axis experts = SameAs(name.c_str(), matrices.values.shape[0], "experts");
  const Axis outputs = SameAs(name.c_str(), OutputsOf(matrices.values, transposed), "outputs");
  MOED_RETURN_IF_ERROR(CheckOptional(name + "_bias", matrices.bias, kFloats, {experts, outputs}));
  if (!matrices.row_scales) return absl::OkStatus();
  return CheckRequired(name + "_row_scales", matrices.row_scales, Only(DType::kF32),
                       {experts, outputs});
}

absl::Status CheckExpertOptions(const std::string& prefix, const ExpertOptions& options) {
  MOED_RETURN_IF_ERROR(
      CheckEnum(prefix + "activation", options.activation, ExpertActivation::kReluSquared));
  MOED_RETURN_IF_ERROR(CheckFinite(prefix + "limit", options.limit, 0));
  MOED_RETURN_IF_ERROR(CheckFinite(prefix + "alpha", options.alpha, -FLT_MAX));
  if (options.gated() || !options.interleaved) return absl::OkStatus();
  return Invalid(prefix + "interleaved", "is set, but the activation has no gate");
}

}  // namespace

absl::Status CheckTokens(const Tensor& x) {
  return CheckRequired("x", x, kFloats, {kTokenAxis, kWidthAxis});
}

absl::Status CheckChosen(const Tensor& x, const Tensor& ids, const Tensor& weights) {
  const Axis tokens = SameAs("x", x.shape[0], "tokens");
  MOED_RETURN_IF_ERROR(CheckRequired("ids", ids, kIndices, {tokens, kSlotAxis}));
  MOED_RETURN_IF_ERROR(CheckSlotCount("ids", ids.shape[0], ids.shape[1]));
  return CheckRequired("weights", weights, kFloats, {tokens, SameAs("ids", ids.shape[1], "slots")});
}

absl::StatusOr<Tensor> DescribeAnswer(const Tensor& x, DType x_dtype) {
  if (x_dtype == DType::kNone) x_dtype = x.dtype;
  if (x_dtype == x.dtype || x_dtype == DType::kF32) return Tensor(x_dtype, x.shape);
  return Invalid("x_dtype", "is ", Name(x_dtype), "; expected F32 or x's ", Name(x.dtype));
}

absl::Status CheckExperts(std::string_view prefix, const ExpertOptions& options,
                          const ExpertWeights& weights, int64_t hidden) {
  const std::string start(prefix);
  MOED_RETURN_IF_ERROR(CheckExpertOptions(start, options));
  const std::string gate_up = start + "gate_up";
  const Axis columns = SameAs("x", hidden, "columns");
  const int halves = options.gated() && !options.interleaved ? 2 : 1;
  MOED_RETURN_IF_ERROR(CheckStack(gate_up, weights.gate_up,
                                  {kExpertAxis, {"outputs", 1, kMaxWidth}, columns, halves},
                                  options.transposed));
  const int64_t experts = weights.gate_up.values.shape[0];
  const int64_t outputs = OutputsOf(weights.gate_up.values, options.transposed);
  if (options.gated() && outputs % 2 != 0) {
    return Invalid(gate_up, "has ", outputs, " outputs; expected as many for gate as for up");
  }
  MOED_RETURN_IF_ERROR(
      CheckRange(start + "first_expert", options.first_expert, 0, kMaxExperts - experts));
  const Axis inner = SameAs(gate_up.c_str(), outputs / (options.gated() ? 2 : 1), "inner values");
  return CheckStack(start + "down", weights.down,
                    {SameAs(gate_up.c_str(), experts, "experts"), columns, inner},
                    options.transposed);
}

}  // namespace moed::internal
