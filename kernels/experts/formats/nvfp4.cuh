// NVFP4 weights on a GPU. A value times its scale has six bits, and so is exact in BF16.
#pragma once

#include <cuda_fp8.h>

#include "moed/kernels/experts/formats/mxfp4.cuh"

namespace moed::internal::nibbles {

struct Nvfp4 : PlainFormat {
  using Scale = uint2;  // for the two halves of a run

  static __device__ __forceinline__ Scale Read(const StoredScale& stored) {
    constexpr float kGain = 0x1p126F / kSumScale;
    const __half2 halves = __nv_cvt_fp8x2_to_halfraw2(
        stored.scale.At<uint8_t>() | stored.scale.At<uint8_t>(1) << 8, __NV_E4M3);
    const float first = __low2float(halves) * kGain;
    const float second = __high2float(halves) * kGain;
    return {Bf16Pair(first, first), Bf16Pair(second, second)};
  }

  static __device__ __forceinline__ void Decode(uint32_t word, int step, Scale scale, Pairs* to) {
    to[0] = ScaledE2m1(word, step < kRunSteps / 2 ? scale.x : scale.y);
  }
};

}  // namespace moed::internal::nibbles
