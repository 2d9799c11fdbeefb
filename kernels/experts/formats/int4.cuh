// INT4 weights on a GPU.
#pragma once

#include "moed/kernels/experts/nibbles/format.cuh"

namespace moed::internal::nibbles {

// Pair `index` of a word's codes. A BF16 value with no other bits than a byte's is that byte over
// 2^133, so the first code is over 2^133 and the second, which stays in its high nibble, over
// 2^129.
__device__ __forceinline__ uint32_t TinyCodes(uint32_t word, int index) {
  return PickBytes(word & 0x0F0F0F0F, word & 0xF0F0F0F0, 0x8480 + index * 0x1111);
}

__device__ __forceinline__ uint32_t MultiplyAddPairs(uint32_t a, uint32_t b, uint32_t c) {
  return BitCast<uint32_t>(
      __hfma2(BitCast<__nv_bfloat162>(a), BitCast<__nv_bfloat162>(b), BitCast<__nv_bfloat162>(c)));
}

// With BF16 scales, and nothing that needs kGeneral. Eight times a scale is exact, so one
// instruction subtracts and scales, and rounds once. Scales from 2^-94 to 2^26 keep it in range.
struct SymmetricInt4 : PlainFormat {
  struct Scale {
    uint32_t factors;
    uint32_t addends;
  };

  static __device__ __forceinline__ Scale Read(const StoredScale& stored) {
    const uint32_t scale = stored.scale.At<uint16_t>() * 0x00010001U;
    return {MultiplyPairs(scale, ExactPair(0x1p101F, 0x1p97F)),
            MultiplyPairs(scale, ExactPair(-8 / kSumScale, -8 / kSumScale))};
  }

  static __device__ __forceinline__ void Decode(uint32_t word, int /*step*/, const Scale& scale,
                                                Pairs* to) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      to[0].words[i] = MultiplyAddPairs(TinyCodes(word, i), scale.factors, scale.addends);
    }
  }
};

// Any INT4. One term rounds the scale and the weight to BF16, and two keep 16 bits.
template <int kWeightTerms>
struct Int4 {
  static constexpr int kTerms = kWeightTerms;
  static constexpr float kSumScale = 64;
  static constexpr bool kGeneral = true;

  struct Scale {
    uint32_t addends;
    uint32_t nearest;
    uint32_t rest;
  };

  static __device__ __forceinline__ Scale Read(const StoredScale& stored) {
    const int zero_point = stored.zero_point.At<uint8_t>();
    const float addend = (stored.has_zero_point ? zero_point : 8) * (-1 / kSumScale);
    // A 16-bit scale is the low or the high half of its word.
    const uint32_t within = stored.scale.position % 4;
    const float value =
        FloatFromBits(stored.scale.At<uint32_t>(-within) >> 8 * within, stored.dtype);
    Scale scale{Bf16Pair(addend, addend)};
    SplitPair(value, value, scale.nearest, scale.rest);
    return scale;
  }

  static __device__ __forceinline__ void Decode(uint32_t word, int /*step*/, const Scale& scale,
                                                Pairs* to) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes =
          MultiplyAddPairs(TinyCodes(word, i), ExactPair(0x1p127F, 0x1p123F), scale.addends);
      to[0].words[i] = MultiplyPairs(codes, scale.nearest);
      if constexpr (kTerms == 2) {
        const auto less = BitCast<uint32_t>(__hneg2(BitCast<__nv_bfloat162>(to[0].words[i])));
        to[1].words[i] =
            MultiplyAddPairs(codes, scale.rest, MultiplyAddPairs(codes, scale.nearest, less));
      }
    }
  }
};

}  // namespace moed::internal::nibbles
