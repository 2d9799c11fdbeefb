// Divides a lane's 16 values by a scale and narrows them to bytes.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>

#include "moed/kernels/core/activation.h"
#include "moed/kernels/quantize/quantization_options.h"

namespace moed::internal {

constexpr int kLaneValues = 16;
using LaneValues = float[kLaneValues];

// Skips NaN, but not infinities.
__device__ __forceinline__ float Magnitude(const LaneValues& values) {
  float pairs[kLaneValues / 2];
#pragma unroll
  for (int i = 0; i < kLaneValues / 2; ++i) {
    pairs[i] = fmaxf(fabsf(values[2 * i]), fabsf(values[2 * i + 1]));
  }
  float largest = 0;
#pragma unroll
  for (const float pair : pairs) largest = fmaxf(largest, pair);
  return largest;
}

__device__ __forceinline__ float FiniteMagnitude(float value) {
  return fabsf(value) <= FLT_MAX ? fabsf(value) : 0;
}

__device__ __forceinline__ float FiniteMagnitude(const LaneValues& values, float magnitude) {
  if (magnitude <= FLT_MAX) return magnitude;
  float largest = 0;
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, FiniteMagnitude(value));
  return largest;
}

template <Format kFormat>
__device__ __forceinline__ uint32_t NarrowFour(const float* values) {
  if constexpr (kFormat == Format::kInt8) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int rounded = max(min(__float2int_rn(values[i]), 127), -127);  // NaN converts to 0
      word |= (rounded & 0xFFU) << (8 * i);
    }
    return word;
  } else {
    constexpr auto kKind = kFormat == Format::kFp8E4M3 ? __NV_E4M3 : __NV_E5M2;
    const uint32_t low = __nv_cvt_float2_to_fp8x2({values[0], values[1]}, __NV_SATFINITE, kKind);
    const uint32_t high = __nv_cvt_float2_to_fp8x2({values[2], values[3]}, __NV_SATFINITE, kKind);
    return low | high << 16;
  }
}

template <Format kFormat>
__device__ __forceinline__ uint4 Narrow(const LaneValues& values) {
  return {NarrowFour<kFormat>(values), NarrowFour<kFormat>(values + 4),
          NarrowFour<kFormat>(values + 8), NarrowFour<kFormat>(values + 12)};
}

__device__ __forceinline__ uint4 Narrow(const LaneValues& values, Format format) {
  if (format == Format::kFp8E4M3) return Narrow<Format::kFp8E4M3>(values);
  return format == Format::kInt8 ? Narrow<Format::kInt8>(values) : Narrow<Format::kFp8E5M2>(values);
}

// Out of line, so that the rare path does not crowd the instruction cache.
static __device__ __noinline__ float DivideSlowly(float value, float scale) {
  return __fdiv_rn(value, scale);
}

// IEEE division refines a reciprocal and then corrects one product. With a shared divisor only the
// second step is per value. It is exact while nothing can overflow or lose bits to a denormal.
class SharedDivisor {
 public:
  static constexpr float kSafe = 0x1p60F;  // for dividends, divisors and their inverses

  __device__ __forceinline__ explicit SharedDivisor(float divisor)
      : SharedDivisor(divisor, Refined(divisor, QuickInverse(divisor))) {}
  __device__ __forceinline__ SharedDivisor(float divisor, float inverse)
      : divisor_(divisor), inverse_(inverse) {}

  // The correction is subtracted so that -0 keeps its sign.
  __device__ __forceinline__ float Quotient(float dividend) const {
    const float estimate = __fmul_rn(dividend, inverse_);
    return fmaf(fmaf(estimate, divisor_, -dividend), -inverse_, estimate);
  }

 private:
  static __device__ __forceinline__ float Refined(float divisor, float inverse) {
    return fmaf(inverse, fmaf(-divisor, inverse, 1), inverse);
  }

  float divisor_;
  float inverse_;
};

// A quotient small enough to lose bits narrows to zero anyway.
__device__ __forceinline__ uint4 Encode(const LaneValues& values, float magnitude, float scale,
                                        Format format) {
  LaneValues quotients;
  if (fmaxf(magnitude, scale) <= SharedDivisor::kSafe && scale >= 1 / SharedDivisor::kSafe) {
    const SharedDivisor divisor(scale);
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) quotients[i] = divisor.Quotient(values[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) quotients[i] = DivideSlowly(values[i], scale);
  }
  return Narrow(quotients, format);
}

}  // namespace moed::internal
