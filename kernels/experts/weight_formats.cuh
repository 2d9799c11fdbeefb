// Each weight format as a decoder into the BF16 pairs that tensor cores take. In a step, each lane
// of a quad has eight values of a row. A format has:
//
//   kBits                         of one stored value
//   kTerms                        how many BF16 values add up to a weight
//   kSumScale                     what the sums must be multiplied by
//   kScaled                       whether it has the next two
//   Scales(matrices, e, output)   a row's scales as they are stored, one for each kScaleInputs
//   ScalePair(stored)             a scale as Decode takes it
//   Decode(row, step, scale, to)  fills to[kTerms]; row(byte) points into a 16-byte chunk
//
// A step is 32 values in a row, and of each eight, lane t takes values 2 t and 2 t + 1. The formats
// of four bits are in formats/.
#pragma once

#include <cuda_bf16.h>

#include "moed/kernels/core/cuda/warp.cuh"
#include "moed/kernels/experts/project_stages.h"

namespace moed::internal {

constexpr int kStepInputs = 32;
constexpr int kChunkBytes = 16;

struct Pairs {
  uint32_t words[4];
};

__device__ __forceinline__ int QuadLane() { return threadIdx.x % 4; }

__device__ __forceinline__ uint32_t Bf16Pair(float low, float high) {
  return BitCast<uint32_t>(__floats2bfloat162_rn(low, high));
}

__device__ __forceinline__ uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  return BitCast<uint32_t>(__hmul2(BitCast<__nv_bfloat162>(a), BitCast<__nv_bfloat162>(b)));
}

// The dtype chooses without a branch, which would keep the loads of a thread's rows apart.
__device__ __forceinline__ float FloatFromBits(uint32_t bits, DType dtype) {
  const float half = F16ToFloat(bits);
  return dtype == DType::kF16 ? half : __uint_as_float(bits << (dtype == DType::kF32 ? 0 : 16));
}

// The nearest BF16 values, and the nearest ones to what those leave over.
__device__ __forceinline__ void SplitPair(float low, float high, uint32_t& nearest,
                                          uint32_t& rest) {
  nearest = Bf16Pair(low, high);
  rest = Bf16Pair(low - Bf16ToFloat(nearest), high - __uint_as_float(nearest & 0xFFFF0000U));
}

// Adds 16 products to each of 16 by 8 sums. The words from `word` on hold the factors.
__device__ __forceinline__ void MultiplyAdd(const Pairs& upper, const Pairs& lower,
                                            const Pairs& inputs, int word, float* sums) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper.words[word]), "r"(lower.words[word]), "r"(upper.words[word + 1]),
        "r"(lower.words[word + 1]), "r"(inputs.words[word]), "r"(inputs.words[word + 1]));
}

template <class Row>
__device__ __forceinline__ Pairs LoadPairs(const Row& row, int step) {
  Pairs pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs.words[i] =
        reinterpret_cast<const uint32_t*>(row((4 * step + i) * kChunkBytes))[QuadLane()];
  }
  return pairs;
}

template <int kValueBits, int kValueTerms>
struct UnscaledWeights {
  static constexpr int kBits = kValueBits;
  static constexpr int kTerms = kValueTerms;
  static constexpr float kSumScale = 1;
  static constexpr bool kScaled = false;
};

struct Bf16Weights : UnscaledWeights<16, 1> {
  template <class Row>
  static __device__ __forceinline__ void Decode(const Row& row, int step, uint32_t, Pairs* to) {
    to[0] = LoadPairs(row, step);
  }
};

struct F16Weights : UnscaledWeights<16, 2> {
  template <class Row>
  static __device__ __forceinline__ void Decode(const Row& row, int step, uint32_t, Pairs* to) {
    const Pairs halves = LoadPairs(row, step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      SplitPair(F16ToFloat(halves.words[i]), F16ToFloat(halves.words[i] >> 16), to[0].words[i],
                to[1].words[i]);
    }
  }
};

struct F32Weights : UnscaledWeights<32, 2> {
  template <class Row>
  static __device__ __forceinline__ void Decode(const Row& row, int step, uint32_t, Pairs* to) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values =
          *reinterpret_cast<const float2*>(row((4 * step + i) * 32 + 8 * QuadLane()));
      SplitPair(values.x, values.y, to[0].words[i], to[1].words[i]);
    }
  }
};

// A narrow code shifted into a BF16 is its value over a huge power of two. The scale makes up for
// all of that power but this, which keeps the scale itself in range: weights from 2^-94 to
// 2^33 come out whole.
constexpr float kShiftedSumScale = 0x1p32F;

// Unlike __byte_perm, this can fill a byte with the sign of another.
__device__ __forceinline__ uint32_t PickBytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t picked = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

// The shifted code is the value over 2^120. The scale and the scaled weight are rounded to BF16.
struct Fp8Weights {
  static constexpr int kBits = 8;
  static constexpr int kTerms = 1;
  static constexpr float kSumScale = kShiftedSumScale;
  static constexpr bool kScaled = true;

  static __device__ __forceinline__ const uint32_t* Scales(const Matrices& matrices, int expert,
                                                           int output) {
    return static_cast<const uint32_t*>(matrices.scales) +
           matrices.Fp8ScaleRow(expert, output) * CeilDiv(matrices.inputs, kFp8Block);
  }
  static constexpr int kScaleInputs = kFp8Block;

  static __device__ __forceinline__ uint32_t ScalePair(uint32_t stored) {
    const float scale = __uint_as_float(stored) * (0x1p120F / kSumScale);
    return Bf16Pair(scale, scale);
  }

  template <class Row>
  static __device__ __forceinline__ void Decode(const Row& row, int step, uint32_t scale,
                                                Pairs* to) {
    // Takes two of eight bytes, and extends the sign of each to 16 bits.
    const uint32_t selector = 0x9180 + QuadLane() * 0x2222;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 codes = *reinterpret_cast<const uint4*>(row((2 * step + i / 2) * kChunkBytes));
      const uint32_t wide = i % 2 == 0 ? PickBytes(codes.x, codes.y, selector)
                                       : PickBytes(codes.z, codes.w, selector);
      to[0].words[i] = MultiplyPairs(wide << 4 & 0x87F087F0, scale);
    }
  }
};

}  // namespace moed::internal
