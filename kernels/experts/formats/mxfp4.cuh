// MXFP4 weights on a GPU.
#pragma once

#include "moed/kernels/experts/nibbles/format.cuh"

namespace moed::internal::nibbles {

// Multiplies each E2M1 value over 2^126 by a pair. Each code is put at the top of a byte, and then
// goes the way of FP8's.
__device__ __forceinline__ Pairs ScaledE2m1(uint32_t word, uint32_t scale) {
  Pairs pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t wide = PickBytes(word << 4, word, 0xC480 + i * 0x1111);
    pairs.words[i] = MultiplyPairs(wide << 2 & 0x81C081C0, scale);
  }
  return pairs;
}

struct Mxfp4 : PlainFormat {
  using Scale = uint32_t;

  static __device__ __forceinline__ Scale Read(const StoredScale& stored) {
    constexpr uint32_t kExponentGain = 126 - 32;
    return min(stored.scale.At<uint8_t>() + kExponentGain, 255U) * 0x00800080;
  }

  static __device__ __forceinline__ void Decode(uint32_t word, int /*step*/, Scale scale,
                                                Pairs* to) {
    to[0] = ScaledE2m1(word, scale);
  }
};

}  // namespace moed::internal::nibbles
