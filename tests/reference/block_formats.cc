#include "moed/tests/reference/block_formats.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "moed/tests/reference/numbers.h"

namespace moed::reference {
namespace {

int NearestE2m1(float magnitude) {
  constexpr std::array kValues = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  int code = 0;
  for (; code < 7; ++code) {
    const float midpoint = (kValues[code] + kValues[code + 1]) / 2;
    if (magnitude < midpoint || (magnitude == midpoint && code % 2 == 0)) break;
  }
  return code;
}

}  // namespace

float PlainNan() { return std::bit_cast<float>(0x7FFFFFFF); }

BlockScale ScaleOfBlock(const QuantizationOptions& options, float magnitude, float outer) {
  const float largest = options.format == Format::kMxfp8 ? 448 : 6;
  if (options.format == Format::kNvfp4) {
    if (std::isnan(magnitude)) return {0x7F, PlainNan()};
    const float scale = RoundTo(DType::kF8E4M3, std::max(magnitude / largest / outer, 0x1p-6F));
    return {static_cast<int>(Encode(DType::kF8E4M3, scale)), 1 / outer / scale};
  }
  if (std::isnan(magnitude)) return {255, options.power_of_two ? NAN : 0};
  int exponent = -127;
  if (options.power_of_two) {
    while (exponent < 127 && std::ldexp(1.0F, exponent) < magnitude / largest) ++exponent;
    return {exponent + 127, exponent == -127 ? 1 : std::ldexp(1.0F, -exponent)};
  }
  if (magnitude > 0) {
    exponent = std::max(std::min(std::ilogb(magnitude), 128) - std::ilogb(largest), exponent);
  }
  return {exponent + 127, std::ldexp(1.0F, -std::max(exponent, -126))};
}

int CodeInBlock(Format format, float value, float factor) {
  float scaled = value * factor;
  if (std::isnan(scaled)) scaled = std::isnan(factor) ? factor : std::isnan(value) ? value : -NAN;
  const int negative = std::signbit(scaled) ? 1 : 0;
  if (format == Format::kMxfp8) return Encode(DType::kF8E4M3, std::abs(scaled)) | negative << 7;
  if (!std::isnan(scaled)) return NearestE2m1(std::abs(scaled)) | negative << 3;
  const uint32_t fraction = (std::bit_cast<uint32_t>(scaled) & 0x7FFFFF) | 0x400000;
  return NearestE2m1(1 + static_cast<float>(fraction) * 0x1p-23F) | negative << 3;
}

}  // namespace moed::reference
