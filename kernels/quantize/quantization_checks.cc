#include <bit>
#include <cfloat>

#include "moed/kernels/core/check.h"
#include "moed/kernels/quantize/block_formats.h"
#include "moed/kernels/quantize/quantize_internal.h"
#include "moed/kernels/quantize/quantize_stages.h"

namespace moed::internal {
namespace {

constexpr float kLeastMagnitude = 1e-30F;

template <NamedEnum Enum>
const char* Named(Enum value) {
  return NamesOf(value)[static_cast<size_t>(value)];
}

absl::Status CheckRowActivation(const QuantizationOptions& options, const Tensor& x) {
  MOED_RETURN_IF_ERROR(
      CheckEnum("quantization.activation", options.activation, Activation::kReluSquared));
  MOED_RETURN_IF_ERROR(CheckFinite("quantization.limit", options.limit, 0));
  MOED_RETURN_IF_ERROR(CheckFinite("quantization.alpha", options.alpha, -FLT_MAX));
  if (options.limit > 0 && options.activation == Activation::kNone) {
    return Invalid("quantization.limit", "is ", options.limit, ", which needs an activation");
  }
  if (options.interleaved && !IsGated(options.activation)) {
    return Invalid("quantization.interleaved", "is set, but quantization.activation is ",
                   Named(options.activation), "; expected one with a gate");
  }
  if (!IsGated(options.activation) || x.shape[1] % 2 == 0) return absl::OkStatus();
  return Invalid("quantization.activation", "needs two halves, but x has ", x.shape[1], " columns");
}

absl::Status CheckHadamard(int size, int width) {
  if (size == 0) return absl::OkStatus();
  if (size < kLeastHadamard || size > kMostHadamard ||
      !std::has_single_bit(static_cast<uint32_t>(size))) {
    return Invalid("quantization.hadamard", "is ", size, "; expected 0, or a power of two from ",
                   kLeastHadamard, " to ", kMostHadamard);
  }
  if (width % size == 0) return absl::OkStatus();
  return Invalid("quantization.hadamard", "is ", size, ", which does not divide the ", width,
                 " values in a row");
}

// A block format fixes what the other formats leave to options.
absl::Status CheckBlockOptions(const QuantizationOptions& options, int width) {
  constexpr QuantizationOptions kDefaults;
  const int size = BlockSizeOf(options.format);
  const auto refuse = [&](const char* field, const auto& value, const auto& expected) {
    return Invalid(field, "is ", value, "; with ", Named(options.format), ", expected ", expected);
  };
  if (options.scaling != Scaling::kPerGroup) {
    return refuse("quantization.scaling", Named(options.scaling), "per_group");
  }
  if (options.group_size != size && options.group_size != kDefaults.group_size) {
    return refuse("quantization.group_size", options.group_size, size);
  }
  if (options.min_magnitude != kDefaults.min_magnitude) {
    return refuse("quantization.min_magnitude", options.min_magnitude, "the default");
  }
  if (options.power_of_two && options.format == Format::kNvfp4) {
    return refuse("quantization.power_of_two", "true", "false");
  }
  if (IsTransposed(options.scale_layout)) {
    return refuse("quantization.scale_layout", Named(options.scale_layout),
                  "row_major or swizzled");
  }
  if (width % size == 0) return absl::OkStatus();
  return Invalid("quantization.format", "is ", Named(options.format), ", whose blocks of ", size,
                 " do not divide the ", width, " values in a row");
}

absl::Status CheckOuterScales(Format format, const Tensor& scales) {
  if (!scales) return absl::OkStatus();
  if (format != Format::kNvfp4) {
    return Invalid("scales", "is given, but ", Named(format), " computes all its own");
  }
  if (scales.shape.rank() == 0) return CheckRequired("scales", scales, kFloats, {});
  return CheckRequired("scales", scales, kFloats, {Axis{"experts", 1, kMaxExperts}});
}

absl::Status CheckScaling(const QuantizationOptions& options, const Tensor& scales) {
  if (options.scale_layout == ScaleLayout::kSwizzled) {
    return Invalid("quantization.scale_layout", "is swizzled, but quantization.format is ",
                   Named(options.format), "; expected mxfp8, mxfp4 or nvfp4");
  }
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
  if (!ComputesScales(options.scaling) || !IsTransposed(options.scale_layout)) {
    return Invalid(kField, "needs computed scales in a transposed quantization.scale_layout");
  }
  if (run > 0 && run % 4 == 0 && rows % run == 0) return absl::OkStatus();
  return Invalid(kField, "is ", run, "; expected a multiple of 4 that divides the ", rows, " rows");
}

}  // namespace

absl::Status CheckQuantization(const QuantizationOptions& options, const Tensor& x,
                               const Tensor& scales, int64_t rows) {
  MOED_RETURN_IF_ERROR(CheckRequired("x", x, kFloats, {kTokenAxis, kWidthAxis}));
  MOED_RETURN_IF_ERROR(CheckEnum("quantization.format", options.format, Format::kNvfp4));
  MOED_RETURN_IF_ERROR(CheckEnum("quantization.scaling", options.scaling, Scaling::kPerExpert));
  MOED_RETURN_IF_ERROR(
      CheckEnum("quantization.scale_layout", options.scale_layout, ScaleLayout::kSwizzled));
  MOED_RETURN_IF_ERROR(CheckRowActivation(options, x));
  MOED_RETURN_IF_ERROR(CheckHadamard(options.hadamard, QuantizedWidth(options, x)));
  if (IsBlockFormat(options.format)) {
    MOED_RETURN_IF_ERROR(CheckBlockOptions(options, QuantizedWidth(options, x)));
    MOED_RETURN_IF_ERROR(CheckOuterScales(options.format, scales));
  } else {
    MOED_RETURN_IF_ERROR(CheckScaling(options, scales));
  }
  return CheckRowsPerExpert(options, rows);
}

absl::Status CheckTiles(const QuantizationOptions& options, const char* source, int64_t step) {
  if (options.scale_layout != ScaleLayout::kSwizzled || step % kSwizzledRows == 0) {
    return absl::OkStatus();
  }
  return Invalid("quantization.scale_layout", "is swizzled, so each expert must start a tile, but ",
                 source, " is ", step, "; expected a multiple of ", kSwizzledRows);
}

}  // namespace moed::internal
