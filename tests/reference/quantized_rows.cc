#include "moed/tests/reference/quantized_rows.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "moed/tests/reference/activation.h"
#include "moed/tests/reference/block_formats.h"
#include "moed/tests/reference/numbers.h"

namespace moed::reference {
namespace {

bool IsFourBits(Format format) { return format == Format::kMxfp4 || format == Format::kNvfp4; }

DType DTypeOf(Format format) {
  if (IsFourBits(format)) return DType::kF4E2M1x2;
  if (format == Format::kInt8) return DType::kI8;
  return format == Format::kFp8E5M2 ? DType::kF8E5M2 : DType::kF8E4M3;
}

std::vector<float> ActivatedRow(const QuantizationOptions& options, const std::vector<float>& row) {
  // After kNone, Activation has the experts' activations in their order.
  const ExpertOptions expert{
      .activation = static_cast<ExpertActivation>(static_cast<int>(options.activation) - 1),
      .limit = options.limit,
      .alpha = options.alpha};
  std::vector<float> activated(row.size() / (expert.gated() ? 2 : 1));
  for (size_t i = 0; i < activated.size(); ++i) {
    const size_t up = options.interleaved ? 2 * i + 1 : row.size() - activated.size() + i;
    activated[i] = Activated(expert, row[options.interleaved ? 2 * i : i], row[up]);
  }
  return activated;
}

void Rotate(size_t block, DType rounding, std::vector<float>& values) {
  for (size_t stride = 1; stride < block; stride *= 2) {
    for (size_t i = 0; i < values.size(); ++i) {
      if ((i & stride) != 0) continue;
      const float sum = values[i] + values[i + stride];
      const float difference = values[i] - values[i + stride];
      values[i] = RoundTo(rounding, sum);
      values[i + stride] = RoundTo(rounding, difference);
    }
  }
}

float FiniteMagnitude(float value) { return std::isfinite(value) ? std::abs(value) : 0; }

// How far a kernel's activated value may be from ours. A rotation spreads an error over its block,
// and where it rounds to 16 bits, a small error can tip a rounding at each level.
std::vector<float> ActivationErrors(const std::vector<float>& values,
                                    const QuantizationOptions& options, DType rounding) {
  const bool rotated = options.hadamard != 0;
  const size_t block = rotated ? options.hadamard : 1;
  // The other activations' exponents are rounded before they are raised.
  const float alone = options.activation == Activation::kSiluMul ? 1e-5F : 4e-5F;
  const float share = !rotated ? alone : rounding == DType::kF32 ? 1e-4F : 0x1p-6F;
  std::vector<float> errors;
  for (size_t begin = 0; begin < values.size(); begin += block) {
    float largest = 0;
    for (size_t i = 0; i < block; ++i) {
      largest = std::max(largest, FiniteMagnitude(values[begin + i]));
    }
    errors.insert(errors.end(), block, share * largest + (rotated ? 1e-6F : 1e-30F));
  }
  return errors;
}

float ScaleFor(float magnitude, const QuantizationOptions& options) {
  const float largest = RoundTo(DTypeOf(options.format), INFINITY);
  const float scale = std::max(magnitude, options.min_magnitude) / largest;
  if (!options.power_of_two) return scale;
  const float below = std::ldexp(1.0F, std::ilogb(scale));
  return below == scale ? scale : 2 * below;
}

}  // namespace

std::vector<float> ReadRow(const Tensor& x, int64_t token, std::optional<float> weight) {
  std::vector<float> values(x.shape[1]);
  for (int64_t h = 0; h < x.shape[1]; ++h) {
    values[h] = ValueAt(x, token * x.shape[1] + h);
    if (weight) values[h] = RoundTo(x.dtype, values[h] * *weight);
    if (!std::isnan(values[h])) continue;
    // A block format shows a NaN's bits.
    const uint32_t bits = BitsAt(x, token * x.shape[1] + h) << (x.dtype == DType::kBF16 ? 16 : 0);
    values[h] = weight || x.dtype == DType::kF16 ? PlainNan() : std::bit_cast<float>(bits);
  }
  return values;
}

bool UsesExpertScales(const QuantizationOptions& options, const Tensor& given_scales) {
  return options.scaling == Scaling::kPerExpert || given_scales.shape.elements() > 1;
}

int64_t BlockScaleAt(const QuantizationOptions& options, const Shape& scales, int64_t row,
                     int64_t block) {
  if (options.scale_layout != ScaleLayout::kSwizzled) return row * scales[1] + block;
  // The bytes are an array [row tiles, column tiles, 32, 4, 4].
  const int64_t tile = row / 128 * (scales[1] / 4) + block / 4;
  return ((tile * 32 + row % 32) * 4 + row % 128 / 32) * 4 + block % 4;
}

QuantizedRows::QuantizedRows(const QuantizationOptions& options, const Tensor& x,
                             const Tensor& given_scales, int64_t rows, std::string scales_name,
                             Answer& answer)
    : options_(options),
      x_dtype_(x.dtype),
      given_scales_(given_scales),
      scales_name_(std::move(scales_name)),
      answer_(answer),
      width_(x.shape[1] / (IsGated(options.activation) ? 2 : 1)),
      y_(answer.Add("y", DTypeOf(options.format),
                    {rows, width_ / (IsFourBits(options.format) ? 2 : 1)})),
      group_size_(options.scaling == Scaling::kPerGroup ? options.group_size : width_) {
  if (IsBlockFormat(options.format)) {
    const bool nvfp4 = options.format == Format::kNvfp4;
    group_size_ = nvfp4 ? 16 : 32;
    const int64_t blocks = width_ / group_size_;
    const bool swizzled = options.scale_layout == ScaleLayout::kSwizzled;
    answer.Add(scales_name_, nvfp4 ? DType::kF8E4M3 : DType::kF8E8M0,
               swizzled ? Shape{RoundUp(rows, 128), RoundUp(blocks, 4)} : Shape{rows, blocks});
    return;
  }
  if (!ComputesScales()) return;
  const int64_t groups = CeilDiv(width_, group_size_);
  if (options.scale_layout == ScaleLayout::kRowMajor) {
    answer.Add(scales_name_, DType::kF32, {rows, groups});
    return;
  }
  const bool packed = options.scale_layout == ScaleLayout::kTransposedUe8m0;
  scale_words_ = packed ? CeilDiv(groups, 4) : groups;
  const int64_t run = options.rows_per_expert;
  answer.Add(
      scales_name_, packed ? DType::kI32 : DType::kF32,
      run == 0 ? Shape{scale_words_, RoundUp(rows, 4)} : Shape{rows / run * scale_words_, run});
}

void QuantizedRows::Write(int64_t row, std::vector<float> values, int64_t expert) {
  const bool activated = options_.activation != Activation::kNone;
  const DType rounding = options_.hadamard_in_f32 ? DType::kF32 : x_dtype_;
  if (activated) values = ActivatedRow(options_, values);
  Rotate(options_.hadamard, rounding, values);
  if (activated || options_.hadamard != 0) {
    std::ranges::replace_if(
        values, [](float value) { return std::isnan(value); }, PlainNan());
  }
  const std::vector<float> errors =
      activated ? ActivationErrors(values, options_, rounding) : std::vector<float>(values.size());
  if (IsBlockFormat(options_.format)) return WriteBlocks(row, values, errors, expert);
  const int64_t width = std::ssize(values);
  for (int64_t begin = 0; begin < width; begin += group_size_) {
    const int64_t end = std::min(begin + group_size_, width);
    Scale scale{};
    if (ComputesScales()) {
      scale = ScaleOf(values, errors, begin, end);
      StoreScale(row, begin / group_size_, scale);
    } else if (const std::optional<float> given = GivenScale(expert)) {
      scale = {*given, *given, *given};
    } else {
      return;
    }
    for (int64_t h = begin; h < end; ++h) StoreValue(row * width + h, values[h], errors[h], scale);
  }
}

// Where an activation's error could change a code, any will do.
void QuantizedRows::WriteBlocks(int64_t row, const std::vector<float>& values,
                                const std::vector<float>& errors, int64_t expert) {
  const std::optional<float> outer = given_scales_ ? GivenScale(expert) : 1.0F;
  if (!outer) return;
  HostTensor& scales = answer_.tensors.at(scales_name_);
  const int per_byte = IsFourBits(options_.format) ? 2 : 1;
  for (int64_t begin = 0; begin < width_; begin += group_size_) {
    float magnitude = 0;
    float error = 0;
    for (int64_t h = begin; h < begin + group_size_; ++h) {
      magnitude = std::isnan(values[h]) ? NAN : std::max(magnitude, std::abs(values[h]));
      error = std::max(error, errors[h]);
    }
    const BlockScale scale = ScaleOfBlock(options_, magnitude, *outer);
    const int64_t at = BlockScaleAt(options_, scales.shape(), row, begin / group_size_);
    scales.SetBits(at, scale.code);
    const bool sure = ScaleOfBlock(options_, std::max(magnitude - error, 0.0F), *outer).code ==
                      ScaleOfBlock(options_, magnitude + error, *outer).code;
    if (!sure) answer_.Allow(scales_name_, at, INFINITY);
    for (int64_t h = begin; h < begin + group_size_; ++h) {
      const auto code = [&](float value) {
        return CodeInBlock(options_.format, value, scale.factor);
      };
      const int64_t byte = (row * width_ + h) / per_byte;
      y_.SetBits(byte, BitsAt(y_.view(), byte) | code(values[h]) << h % per_byte * 4);
      if (!sure || (errors[h] > 0 && code(values[h] - errors[h]) != code(values[h] + errors[h]))) {
        answer_.Allow("y", byte, INFINITY);
      }
    }
  }
}

bool QuantizedRows::ComputesScales() const {
  return options_.scaling == Scaling::kPerGroup || options_.scaling == Scaling::kPerRow;
}

std::optional<float> QuantizedRows::GivenScale(int64_t expert) {
  const int64_t at = UsesExpertScales(options_, given_scales_) ? expert : 0;
  if (at < 0 || at >= given_scales_.shape.elements()) return std::nullopt;
  const double scale = ValueAt(given_scales_, at);
  if (scale > 0 && std::isfinite(scale)) return scale;
  answer_.Report(Fault::kBadScale, at);
  return std::nullopt;
}

QuantizedRows::Scale QuantizedRows::ScaleOf(const std::vector<float>& values,
                                            const std::vector<float>& errors, int64_t begin,
                                            int64_t end) const {
  float magnitude = 0;
  float error = 0;
  for (int64_t h = begin; h < end; ++h) {
    magnitude = std::max(magnitude, FiniteMagnitude(values[h]));
    error = std::max(error, errors[h]);
  }
  return {ScaleFor(magnitude, options_), ScaleFor(magnitude - error, options_),
          ScaleFor(magnitude + error, options_)};
}

void QuantizedRows::StoreScale(int64_t row, int64_t group, const Scale& scale) {
  HostTensor& scales = answer_.tensors.at(scales_name_);
  const int64_t pitch = scales.shape()[1];
  // Without rows_per_expert, every row is below the pitch.
  const auto transposed = [&](int64_t word) {
    return (row / pitch * scale_words_ + word) * pitch + row % pitch;
  };
  if (options_.scale_layout == ScaleLayout::kTransposedUe8m0) {
    const int64_t at = transposed(group / 4);
    const uint64_t exponent = std::ilogb(scale.value) + 127;
    scales.SetBits(at, BitsAt(scales.view(), at) | exponent << group % 4 * 8);
    if (scale.least != scale.most) answer_.Allow(scales_name_, at, INFINITY);
    return;
  }
  const bool row_major = options_.scale_layout == ScaleLayout::kRowMajor;
  const int64_t at = row_major ? row * pitch + group : transposed(group);
  scales.Set(at, scale.value);
  if (scale.least != scale.most) answer_.Allow(scales_name_, at, scale.most - scale.least);
}

void QuantizedRows::StoreValue(int64_t at, float value, float error, const Scale& scale) {
  y_.Set(at, value / scale.value);
  if (error == 0) return;
  const float least = RoundTo(y_.dtype(), std::max(std::abs(value) - error, 0.0F) / scale.most);
  const float most = RoundTo(y_.dtype(), (std::abs(value) + error) / scale.least);
  const float spread = std::abs(value) > error ? most - least : 2 * most;
  answer_.Allow("y", at, std::fmax(spread, kSameValue));
}

}  // namespace moed::reference
