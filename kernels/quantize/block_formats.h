// The arithmetic of MXFP8, MXFP4 and NVFP4, for both devices. It gives torchao's bits. Beside a NaN
// scale, where the codes mean nothing, they are those of PyTorch's vector code on x86.
#pragma once

#include <cmath>

#include "moed/kernels/core/arrays.h"
#include "moed/kernels/quantize/quantization_options.h"

namespace moed::internal {

MOED_HOST_DEVICE constexpr int BlockSizeOf(Format format) {
  return format == Format::kNvfp4 ? 16 : 32;
}
MOED_HOST_DEVICE constexpr int ValuesPerByte(Format format) {
  return format == Format::kMxfp4 || format == Format::kNvfp4 ? 2 : 1;
}
MOED_HOST_DEVICE constexpr float LargestBlockValue(Format format) {
  return format == Format::kMxfp8 ? 448 : 6;
}

constexpr uint32_t kPlainNan = 0x7FFFFFFF;  // any NaN that has been through arithmetic
constexpr uint32_t kQuietNan = 0x7FC00000;
constexpr uint32_t kInvalidNan = 0xFFC00000;  // what x86 makes of 0 times infinity

// A block's stored scale, and what its values are multiplied by before they are rounded.
struct BlockScale {
  uint32_t code;
  float factor;
};

// In these, `magnitude` is the block's largest, or NaN if it holds one. They have no branches, so
// that a loop over blocks can be vectorised.

// OCP's rule, which may clip. The least scale, 2^-127, divides as 2^-126 does.
MOED_HOST_DEVICE BlockScale FlooredScale(float magnitude, Format format) {
  const int largest_exponent = format == Format::kMxfp8 ? 8 : 2;
  const auto bits = BitCast<int32_t>(magnitude);
  const int exponent = (bits >> 23) - largest_exponent;
  const bool is_nan = bits > 0x7F800000;
  const int factor_exponent = is_nan ? 0 : 254 - (exponent < 1 ? 1 : exponent);
  const int code = is_nan ? 255 : exponent < 0 ? 0 : exponent;
  return {static_cast<uint32_t>(code), BitCast<float>(factor_exponent << 23)};
}

// The rule of cuBLAS. A block with the least scale is not divided, and so becomes zeros.
MOED_HOST_DEVICE BlockScale CeiledScale(float magnitude, Format format) {
  const auto bits = BitCast<uint32_t>(magnitude / LargestBlockValue(format));
  const uint32_t exponent = bits <= 0x400000 ? 0 : (bits + 0x7FFFFF) >> 23;
  const uint32_t code = BitCast<int32_t>(magnitude) > 0x7F800000 ? 255
                        : exponent > 254                         ? 254
                                                                 : exponent;
  const uint32_t factor = code == 255   ? kQuietNan
                          : code == 254 ? 0x400000
                          : code == 0   ? 0x3F800000
                                        : (254 - code) << 23;
  return {code, BitCast<float>(factor)};
}

// The scale of an NVFP4 block, which is a normal E4M3 number.
struct Nvfp4Divisor {
  uint32_t code;
  float value;
};
MOED_HOST_DEVICE Nvfp4Divisor NearestNvfp4Divisor(float scale) {
  constexpr int32_t kLeast = 0x3C800000;    // 2^-6
  constexpr int32_t kLargest = 0x43E00000;  // 448
  const auto wanted = BitCast<int32_t>(scale);
  const int32_t held = wanted < kLeast ? kLeast : wanted > kLargest ? kLargest : wanted;
  const int32_t rounded = (held + 0x7FFFF + (held >> 20 & 1)) & 0x7FF00000;
  return {static_cast<uint32_t>((rounded - kLeast) >> 20) + 8, BitCast<float>(rounded)};
}

// `outer` is the tensor's or the expert's scale.
MOED_HOST_DEVICE BlockScale Nvfp4Scale(float magnitude, float outer) {
  const Nvfp4Divisor divisor = NearestNvfp4Divisor(magnitude / 6 / outer);
  const auto factor = BitCast<uint32_t>(1 / outer / divisor.value);
  const uint32_t all_if_nan = BitCast<int32_t>(magnitude) > 0x7F800000 ? ~0U : 0;
  return {divisor.code | (all_if_nan & 0x7F), BitCast<float>(factor | (all_if_nan & kPlainNan))};
}

// The bits of value * factor where that is NaN, whatever the device would make of it.
MOED_HOST_DEVICE uint32_t NanProduct(float value, float factor) {
  if (std::isnan(factor)) return BitCast<uint32_t>(factor);
  return std::isnan(value) ? BitCast<uint32_t>(value) : kInvalidNan;
}

// A NaN keeps its sign. E2M1 has none, and takes the NaN's fraction, from 1.5 to 2, for a number.
MOED_HOST_DEVICE uint32_t CodeOfNan(uint32_t bits, Format format) {
  if (format == Format::kMxfp8) return 0x7F | (bits >> 31 << 7);
  return (3 + (bits >> 21 & 1)) | (bits >> 31 << 3);
}

}  // namespace moed::internal
