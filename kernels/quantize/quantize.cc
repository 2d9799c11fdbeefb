#include "moed/kernels/quantize/quantize.h"

#include "moed/kernels/core/check.h"
#include "moed/kernels/quantize/quantize_internal.h"
#include "moed/kernels/quantize/quantize_stages.h"

namespace moed {
namespace internal {
namespace {

constexpr float kLeastMagnitude = 1e-30F;

int WidthOf(const QuantizationOptions& options, const Tensor& x) {
  return static_cast<int>(x.shape[1]) / (options.activation == Activation::kNone ? 1 : 2);
}

int GroupSizeOf(const QuantizationOptions& options, int width) {
  return options.scaling == Scaling::kPerRow ? width : options.group_size;
}

int GroupsOf(const QuantizationOptions& options, int width) {
  return ComputesScales(options.scaling) ? CeilDiv(width, GroupSizeOf(options, width)) : 0;
}

int ScaleWordsOf(const QuantizationOptions& options, int groups) {
  return options.scale_layout == ScaleLayout::kTransposedUe8m0 ? CeilDiv(groups, 4) : groups;
}

DType DTypeOf(Format format) {
  if (format == Format::kInt8) return DType::kI8;
  return format == Format::kFp8E4M3 ? DType::kF8E4M3 : DType::kF8E5M2;
}

absl::Status CheckTransform(const QuantizationOptions& options, const Tensor& x) {
  MOED_RETURN_IF_ERROR(
      CheckEnum("quantization.activation", options.activation, Activation::kSiluMul));
  if (options.activation != Activation::kNone && x.shape[1] % 2 != 0) {
    return Invalid("quantization.activation", "needs two halves, but x has ", x.shape[1],
                   " columns");
  }
  if (options.hadamard == 0) return absl::OkStatus();
  if (options.hadamard != kHadamardSize) {
    return Invalid("quantization.hadamard", "is ", options.hadamard, "; expected 0 or 32");
  }
  if (WidthOf(options, x) % kHadamardSize == 0) return absl::OkStatus();
  return Invalid("quantization.hadamard", "is 32, which does not divide the ", WidthOf(options, x),
                 " columns of x");
}

absl::Status CheckScaling(const QuantizationOptions& options, const Tensor& scales) {
  MOED_RETURN_IF_ERROR(CheckEnum("quantization.scaling", options.scaling, Scaling::kPerExpert));
  MOED_RETURN_IF_ERROR(
      CheckEnum("quantization.scale_layout", options.scale_layout, ScaleLayout::kTransposedUe8m0));
  MOED_RETURN_IF_ERROR(CheckRange("quantization.group_size", options.group_size, 1, kMaxWidth));
  MOED_RETURN_IF_ERROR(
      CheckFinite("quantization.min_magnitude", options.min_magnitude, kLeastMagnitude));
  if (!ComputesScales(options.scaling)) {
    const bool per_expert = options.scaling == Scaling::kPerExpert;
    return CheckRequired("scales", scales, kFloats,
                         {per_expert ? Axis{"experts", 1, kMaxExperts} : kOneValue});
  }
  if (scales) {
    return Invalid("scales", "is given, but quantization.scaling computes its own; expected ",
                   "SCALING_STATIC or SCALING_PER_EXPERT");
  }
  if (options.scale_layout == ScaleLayout::kTransposedUe8m0 && !options.power_of_two) {
    return Invalid("quantization.scale_layout", "is UE8M0, which needs quantization.power_of_two");
  }
  return absl::OkStatus();
}

absl::Status CheckRowsPerExpert(const QuantizationOptions& options, int64_t rows) {
  constexpr const char* kField = "quantization.rows_per_expert";
  const int run = options.rows_per_expert;
  if (run == 0) return absl::OkStatus();
  if (!ComputesScales(options.scaling) || options.scale_layout == ScaleLayout::kRowMajor) {
    return Invalid(kField, "needs computed scales in a transposed quantization.scale_layout");
  }
  if (run > 0 && run % 4 == 0 && rows % run == 0) return absl::OkStatus();
  return Invalid(kField, "is ", run, "; expected a multiple of 4 that divides the ", rows, " rows");
}

Shape ScalesShape(const QuantizationOptions& options, int64_t rows, int64_t words) {
  if (options.scale_layout == ScaleLayout::kRowMajor) return {rows, words};
  if (options.rows_per_expert == 0) return {words, RoundUp(rows, 4)};
  return {rows / options.rows_per_expert * words, options.rows_per_expert};
}

absl::Status CheckExpertIds(const Tensor& ids, int64_t tokens) {
  const Axis token_axis = SameAs("x", tokens, "tokens");
  if (ids.shape.rank() <= 1) return CheckRequired("ids", ids, kIndices, {token_axis});
  MOED_RETURN_IF_ERROR(CheckRequired("ids", ids, kIndices, {token_axis, kSlotAxis}));
  return CheckSlotCount("ids", tokens, ids.shape[1]);
}

int SlotsPerToken(const QuantizationOptions& options, const Tensor& ids) {
  const bool fans_out = options.scaling == Scaling::kPerExpert && ids.shape.rank() == 2;
  return fans_out ? static_cast<int>(ids.shape[1]) : 1;
}

absl::Status CheckCounts(const QuantizationOptions& options, const Quantize::Inputs& inputs) {
  if (!inputs.counts) return absl::OkStatus();
  MOED_RETURN_IF_ERROR(
      CheckRequired("counts", inputs.counts, kIndices, {Axis{"experts", 1, kMaxExperts}}));
  const int64_t experts = inputs.counts.shape[0];
  const int64_t rows = inputs.x.shape[0];
  if (rows % experts != 0) {
    return Invalid("counts", "has ", experts, " experts, which cannot have equal shares of x's ",
                   rows, " rows");
  }
  if (rows > 0 && options.rows_per_expert != 0 && options.rows_per_expert != rows / experts) {
    return Invalid("counts", "gives each expert ", rows / experts,
                   " rows, but quantization.rows_per_expert is ", options.rows_per_expert);
  }
  if (SlotsPerToken(options, inputs.ids) == 1) return absl::OkStatus();
  return Invalid("counts", "cannot go with several ids for each row");
}

}  // namespace

absl::StatusOr<Quantize::Outputs> DescribeQuantized(const QuantizationOptions& options,
                                                    const Tensor& x, const Tensor& scales,
                                                    int64_t rows) {
  MOED_RETURN_IF_ERROR(CheckRequired("x", x, kFloats, {kTokenAxis, kWidthAxis}));
  MOED_RETURN_IF_ERROR(CheckEnum("quantization.format", options.format, Format::kInt8));
  MOED_RETURN_IF_ERROR(CheckTransform(options, x));
  MOED_RETURN_IF_ERROR(CheckScaling(options, scales));
  MOED_RETURN_IF_ERROR(CheckRowsPerExpert(options, rows));
  const int width = WidthOf(options, x);
  Quantize::Outputs outputs{.y = Tensor(DTypeOf(options.format), {rows, width})};
  if (ComputesScales(options.scaling)) {
    const int64_t words = ScaleWordsOf(options, GroupsOf(options, width));
    outputs.scales =
        Tensor(options.scale_layout == ScaleLayout::kTransposedUe8m0 ? DType::kI32 : DType::kF32,
               ScalesShape(options, rows, words));
  }
  return outputs;
}

void EnqueueQuantized(const QuantizationOptions& options, const Tensor& x, const Tensor& scales,
                      const Choices& experts, const RowMap& map, const Quantize::Outputs& outputs,
                      Launcher& launcher) {
  const int width = WidthOf(options, x);
  QuantizeStage stage{.map = map,
                      .options = options,
                      .x = x.data,
                      .dtype = x.dtype,
                      .width = width,
                      .groups = GroupsOf(options, width),
                      .given_scales = Floats(scales),
                      .num_given_scales = static_cast<int>(scales.shape[0]),
                      .experts = experts,
                      .y = outputs.y.as<uint8_t>()};
  stage.options.group_size = GroupSizeOf(options, width);
  stage.map.scales = outputs.scales.as<uint32_t>();
  stage.map.scale_words = ScaleWordsOf(options, stage.groups);
  stage.map.transposed = options.scale_layout != ScaleLayout::kRowMajor;
  stage.map.rows_per_expert = options.rows_per_expert;
  if (stage.NeedsMagnitudes()) {
    stage.magnitudes = launcher.Scratch<uint32_t>(stage.Sources() * stage.groups);
  }
  launcher.Launch(stage);
}

}  // namespace internal

absl::StatusOr<Quantize::Outputs> Quantize::Describe(const Options& options, const Inputs& inputs) {
  const QuantizationOptions& quantization = options.quantization;
  MOED_RETURN_IF_ERROR(internal::CheckRequired("x", inputs.x, internal::kFloats,
                                               {internal::kTokenAxis, internal::kWidthAxis}));
  const int64_t tokens = inputs.x.shape[0];
  if (quantization.scaling == Scaling::kPerExpert) {
    MOED_RETURN_IF_ERROR(internal::CheckExpertIds(inputs.ids, tokens));
  }
  MOED_RETURN_IF_ERROR(internal::CheckCounts(quantization, inputs));
  return internal::DescribeQuantized(quantization, inputs.x, inputs.scales,
                                     tokens * internal::SlotsPerToken(quantization, inputs.ids));
}

void Quantize::Enqueue(const Options& options, const Inputs& inputs, const Outputs& outputs,
                       internal::Launcher& launcher) {
  using Form = internal::Choices::Form;
  const auto tokens = static_cast<int>(inputs.x.shape[0]);
  const int slots = internal::SlotsPerToken(options.quantization, inputs.ids);
  const internal::Choices experts{inputs.ids.as<const void>(),
                                  inputs.ids.dtype == DType::kI64 ? Form::kI64 : Form::kI32, slots};
  const internal::RowMap map{
      .tokens = tokens,
      .slots_per_token = slots,
      .rows = tokens * slots,
      .run_counts = internal::Indices(inputs.counts),
      .run_rows = inputs.counts ? tokens / static_cast<int>(inputs.counts.shape[0]) : 0,
      .skip_padding = options.skip_padding,
      .sparse = static_cast<bool>(inputs.counts),
      .status = launcher.status_word()};
  internal::EnqueueQuantized(options.quantization, inputs.x, inputs.scales, experts, map, outputs,
                             launcher);
}

}  // namespace moed
