// Each weight format as a decoder of eight consecutive values of a row into BF16 pairs. A format
// has:
//
//   kBits                       of one stored value
//   kTerms                      how many BF16 values add up to a weight
//   kScaled                     whether each 32 values of a row have a scale
//   LoadScale(m, e, out, step)  that scale as it is stored
//   ScalePair(stored)           that scale as two equal BF16 values
//   Decode(bytes, scale, to)    fills to[kTerms]
//   Arrange(values)             puts eight BF16 inputs in the order in which Decode gives weights
#pragma once

#include <cuda_bf16.h>

#include "moed/kernels/experts/project_stages.h"

namespace moed::internal {

constexpr int kStepInputs = 32;

struct Pairs {
  uint32_t words[4];
};

__device__ __forceinline__ uint32_t Bf16Pair(float low, float high) {
  return BitCast<uint32_t>(__floats2bfloat162_rn(low, high));
}

__device__ __forceinline__ uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  return BitCast<uint32_t>(__hmul2(BitCast<__nv_bfloat162>(a), BitCast<__nv_bfloat162>(b)));
}

// The nearest BF16 values, and the nearest ones to what those leave over.
__device__ __forceinline__ void SplitPair(float low, float high, uint32_t& nearest,
                                          uint32_t& rest) {
  nearest = Bf16Pair(low, high);
  rest = Bf16Pair(low - Bf16ToFloat(nearest), high - __uint_as_float(nearest & 0xFFFF0000U));
}

__device__ __forceinline__ Pairs LoadPairs(const void* bytes) {
  return BitCast<Pairs>(*static_cast<const uint4*>(bytes));
}

struct PlainFormat {
  static constexpr int kTerms = 1;
  static constexpr bool kScaled = false;
  static __device__ __forceinline__ Pairs Arrange(Pairs values) { return values; }
};

struct Bf16Weights : PlainFormat {
  static constexpr int kBits = 16;
  static __device__ __forceinline__ void Decode(const void* bytes, uint32_t /*scale*/, Pairs* to) {
    to[0] = LoadPairs(bytes);
  }
};

struct F16Weights : PlainFormat {
  static constexpr int kBits = 16;
  static constexpr int kTerms = 2;
  static __device__ __forceinline__ void Decode(const void* bytes, uint32_t /*scale*/, Pairs* to) {
    const Pairs halves = LoadPairs(bytes);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      SplitPair(F16ToFloat(halves.words[i]), F16ToFloat(halves.words[i] >> 16), to[0].words[i],
                to[1].words[i]);
    }
  }
};

struct F32Weights : PlainFormat {
  static constexpr int kBits = 32;
  static constexpr int kTerms = 2;
  static __device__ __forceinline__ void Decode(const void* bytes, uint32_t /*scale*/, Pairs* to) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float4 values = static_cast<const float4*>(bytes)[i];
      SplitPair(values.x, values.y, to[0].words[2 * i], to[1].words[2 * i]);
      SplitPair(values.z, values.w, to[0].words[2 * i + 1], to[1].words[2 * i + 1]);
    }
  }
};

// An E4M3 code shifted into a BF16 is the value over 2^120. The scale and the scaled weight are
// rounded to BF16.
struct Fp8Weights : PlainFormat {
  static constexpr int kBits = 8;
  static constexpr bool kScaled = true;

  static __device__ __forceinline__ uint32_t LoadScale(const Matrices& matrices, int expert,
                                                       int output, int step) {
    const int64_t row = matrices.Fp8ScaleRow(expert, output);
    return static_cast<const uint32_t*>(matrices.scales)[row * CeilDiv(matrices.inputs, kFp8Block) +
                                                         step / (kFp8Block / kStepInputs)];
  }
  static __device__ __forceinline__ uint32_t ScalePair(uint32_t stored) {
    return Bf16Pair(__uint_as_float(stored), __uint_as_float(stored));
  }

  static __device__ __forceinline__ void Decode(const void* bytes, uint32_t scale, Pairs* to) {
    constexpr uint32_t kTwoTo120 = 0x7B807B80;
    const uint2 codes = *static_cast<const uint2*>(bytes);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t top = __byte_perm(i < 2 ? codes.x : codes.y, 0, i % 2 == 0 ? 0x1404 : 0x3424);
      const uint32_t small = (top >> 4 & 0x07F007F0) | (top & 0x80008000);
      to[0].words[i] = MultiplyPairs(MultiplyPairs(small, kTwoTo120), scale);
    }
  }
};

// An E2M1 code shifted into a BF16 is the value over 2^126. A pair is made of codes i and i + 4,
// which are 16 bits apart already.
struct Mxfp4Weights {
  static constexpr int kBits = 4;
  static constexpr int kTerms = 1;
  static constexpr bool kScaled = true;
  static_assert(kMxfp4Block == kStepInputs);

  static __device__ __forceinline__ uint32_t LoadScale(const Matrices& matrices, int expert,
                                                       int output, int step) {
    const int64_t row = int64_t{expert} * matrices.outputs + output;
    return static_cast<const uint8_t*>(
        matrices.scales)[row * (matrices.inputs / kMxfp4Block) + step];
  }
  static __device__ __forceinline__ uint32_t ScalePair(uint32_t stored) {
    constexpr uint32_t kTwoToMinus127 = 0x00400040;
    return max(stored * 0x00800080, kTwoToMinus127);
  }

  static __device__ __forceinline__ void Decode(const void* bytes, uint32_t scale, Pairs* to) {
    constexpr uint32_t kTwoTo126 = 0x7E807E80;
    const uint32_t codes = *static_cast<const uint32_t*>(bytes);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // The product has each code at bit 6, for its magnitude, and at bit 12, for its sign.
      const uint32_t nibbles = codes >> (i / 2 * 8) & (i % 2 == 0 ? 0x000F000F : 0x00F000F0);
      const uint32_t small = nibbles * (i % 2 == 0 ? 0x1040 : 0x104) & 0x81C081C0;
      to[0].words[i] = MultiplyPairs(MultiplyPairs(small, kTwoTo126), scale);
    }
  }

  static __device__ __forceinline__ Pairs Arrange(Pairs values) {
    const uint32_t* words = values.words;
    return {{__byte_perm(words[0], words[2], 0x5410), __byte_perm(words[0], words[2], 0x7632),
             __byte_perm(words[1], words[3], 0x5410), __byte_perm(words[1], words[3], 0x7632)}};
  }
};

}  // namespace moed::internal
