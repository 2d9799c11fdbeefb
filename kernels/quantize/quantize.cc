#include "moed/kernels/quantize/quantize.h"

#include "moed/kernels/core/check.h"
#include "moed/kernels/quantize/block_formats.h"
#include "moed/kernels/quantize/quantize_internal.h"
#include "moed/kernels/quantize/quantize_stages.h"

namespace moed {
namespace internal {
namespace {

int GroupSizeOf(const QuantizationOptions& options, int width) {
  if (IsBlockFormat(options.format)) return BlockSizeOf(options.format);
  return options.scaling == Scaling::kPerRow ? width : options.group_size;
}

int GroupsOf(const QuantizationOptions& options, int width) {
  return ComputesScales(options.scaling) ? CeilDiv(width, GroupSizeOf(options, width)) : 0;
}

int ScaleWordsOf(const QuantizationOptions& options, int groups) {
  return options.scale_layout == ScaleLayout::kTransposedUe8m0 ? CeilDiv(groups, 4) : groups;
}

DType DTypeOf(Format format) {
  if (ValuesPerByte(format) == 2) return DType::kF4E2M1x2;
  if (format == Format::kInt8) return DType::kI8;
  return format == Format::kFp8E5M2 ? DType::kF8E5M2 : DType::kF8E4M3;
}

DType ScalesDType(const QuantizationOptions& options) {
  if (options.format == Format::kNvfp4) return DType::kF8E4M3;
  if (IsBlockFormat(options.format)) return DType::kF8E8M0;
  return options.scale_layout == ScaleLayout::kTransposedUe8m0 ? DType::kI32 : DType::kF32;
}

Shape ScalesShape(const QuantizationOptions& options, int64_t rows, int64_t words) {
  if (options.scale_layout == ScaleLayout::kRowMajor) return {rows, words};
  if (options.scale_layout == ScaleLayout::kSwizzled) {
    return {RoundUp(rows, kSwizzledRows), RoundUp(words, kSwizzledColumns)};
  }
  if (options.rows_per_expert == 0) return {words, RoundUp(rows, 4)};
  return {rows / options.rows_per_expert * words, options.rows_per_expert};
}

absl::Status CheckExpertIds(const Tensor& ids, int64_t tokens) {
  const Axis token_axis = SameAs("x", tokens, "tokens");
  if (ids.shape.rank() <= 1) return CheckRequired("ids", ids, kIndices, {token_axis});
  MOED_RETURN_IF_ERROR(CheckRequired("ids", ids, kIndices, {token_axis, kSlotAxis}));
  return CheckSlotCount("ids", tokens, ids.shape[1]);
}

int SlotsPerToken(const QuantizationOptions& options, const Quantize::Inputs& inputs) {
  const bool fans_out = ScalesByExpert(options, inputs.scales) && inputs.ids.shape.rank() == 2;
  return fans_out ? static_cast<int>(inputs.ids.shape[1]) : 1;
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
  if (SlotsPerToken(options, inputs) != 1) {
    return Invalid("counts", "cannot go with several ids for each row");
  }
  return CheckTiles(options, "an expert's share of x's rows", rows / experts);
}

QuantizationOptions StageOptions(QuantizationOptions options, const Tensor& scales, int width) {
  options.group_size = GroupSizeOf(options, width);
  if (options.format == Format::kNvfp4 && scales) {
    options.scaling = ScalesByExpert(options, scales) ? Scaling::kPerExpert : Scaling::kStatic;
  }
  return options;
}

}  // namespace

absl::StatusOr<Quantize::Outputs> DescribeQuantized(const QuantizationOptions& options,
                                                    const Tensor& x, const Tensor& scales,
                                                    int64_t rows) {
  MOED_RETURN_IF_ERROR(CheckQuantization(options, x, scales, rows));
  const int width = QuantizedWidth(options, x);
  Quantize::Outputs outputs{
      .y = Tensor(DTypeOf(options.format), {rows, width / ValuesPerByte(options.format)})};
  if (ComputesScales(options.scaling)) {
    const int64_t words = ScaleWordsOf(options, GroupsOf(options, width));
    outputs.scales = Tensor(ScalesDType(options), ScalesShape(options, rows, words));
  }
  return outputs;
}

void EnqueueQuantized(const QuantizationOptions& options, const Tensor& x, const Tensor& scales,
                      const Choices& experts, const RowMap& map, const Quantize::Outputs& outputs,
                      Launcher& launcher) {
  const int width = QuantizedWidth(options, x);
  QuantizeStage stage{.map = map,
                      .options = StageOptions(options, scales, width),
                      .x = x.data,
                      .dtype = x.dtype,
                      .width = width,
                      .groups = GroupsOf(options, width),
                      .given_scales = Floats(scales),
                      .num_given_scales = static_cast<int>(scales.shape[0]),
                      .experts = experts,
                      .y = outputs.y.as<uint8_t>()};
  if (IsBlockFormat(options.format)) {
    const bool swizzled = options.scale_layout == ScaleLayout::kSwizzled;
    launcher.Launch(
        BlockQuantizeStage{stage, {outputs.scales.as<uint8_t>(), stage.groups, swizzled}});
    return;
  }
  stage.map.scales = outputs.scales.as<uint32_t>();
  stage.map.scale_words = ScaleWordsOf(options, stage.groups);
  stage.map.transposed = IsTransposed(options.scale_layout);
  stage.map.rows_per_expert = stage.options.rows_per_expert;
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
  if (internal::ScalesByExpert(quantization, inputs.scales)) {
    MOED_RETURN_IF_ERROR(internal::CheckExpertIds(inputs.ids, tokens));
  }
  MOED_RETURN_IF_ERROR(internal::CheckCounts(quantization, inputs));
  return internal::DescribeQuantized(quantization, inputs.x, inputs.scales,
                                     tokens * internal::SlotsPerToken(quantization, inputs));
}

void Quantize::Enqueue(const Options& options, const Inputs& inputs, const Outputs& outputs,
                       internal::Launcher& launcher) {
  using Form = internal::Choices::Form;
  const auto tokens = static_cast<int>(inputs.x.shape[0]);
  const int slots = internal::SlotsPerToken(options.quantization, inputs);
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
