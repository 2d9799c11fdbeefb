// A lane holds 16 values of a block of `size`, so the first four butterfly steps stay within it,
// and each further one crosses to another lane.
#pragma once

#include "moed/kernels/core/cuda/values.cuh"
#include "moed/kernels/quantize/encode.cuh"

namespace moed::internal {

// Each result is rounded to Rounding.
template <class Rounding>
__device__ __forceinline__ void HadamardOfFloats(LaneValues& values, int size) {
#pragma unroll
  for (int stride = 1; stride < kLaneValues; stride *= 2) {
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      if ((i & stride) != 0) continue;
      const float sum = __fadd_rn(values[i], values[i + stride]);
      values[i + stride] = RoundTo<Rounding>(__fsub_rn(values[i], values[i + stride]));
      values[i] = RoundTo<Rounding>(sum);
    }
  }
#pragma unroll 1
  for (int lanes = 1; lanes * kLaneValues < size; lanes *= 2) {
    const float sign = (Lane() & lanes) == 0 ? 1 : -1;
#pragma unroll
    for (float& value : values) {
      value = RoundTo<Rounding>(fmaf(sign, value, __shfl_xor_sync(kAllLanes, value, lanes)));
    }
  }
}

// The same on 16-bit values, two to an instruction, whose own rounding is the one wanted.
template <class T>
__device__ __forceinline__ void HadamardOfPairs(uint4 (&vectors)[2], int size) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  constexpr uint32_t kOne = std::is_same_v<T, __half> ? 0x3C00 : 0x3F80;
  constexpr uint32_t kMinusOne = kOne | 0x8000;
  constexpr int kPairs = kLaneValues / 2;
  Pair pairs[kPairs];
  memcpy(pairs, vectors, sizeof(pairs));
  const auto plus_minus = BitCast<Pair>(kOne | kMinusOne << 16);
#pragma unroll
  for (Pair& pair : pairs) pair = __hfma2(Pair(pair.y, pair.y), plus_minus, Pair(pair.x, pair.x));
#pragma unroll
  for (int stride = 1; stride < kPairs; stride *= 2) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if ((i & stride) != 0) continue;
      const Pair sum = __hadd2(pairs[i], pairs[i + stride]);
      pairs[i + stride] = __hsub2(pairs[i], pairs[i + stride]);
      pairs[i] = sum;
    }
  }
#pragma unroll 1
  for (int lanes = 1; lanes * kLaneValues < size; lanes *= 2) {
    const auto sign = BitCast<Pair>(((Lane() & lanes) == 0 ? kOne : kMinusOne) * 0x10001U);
#pragma unroll
    for (Pair& pair : pairs) pair = __hfma2(sign, pair, __shfl_xor_sync(kAllLanes, pair, lanes));
  }
  memcpy(vectors, pairs, sizeof(pairs));
}

}  // namespace moed::internal
