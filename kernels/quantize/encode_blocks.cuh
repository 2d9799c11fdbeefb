// Encodes a lane's 16 values in a block format. They are one block of NVFP4, or half a block of MX.
// Ordinary numbers take a quicker way to the bits that block_formats.h defines.
#pragma once

#include "moed/kernels/quantize/block_formats.h"
#include "moed/kernels/quantize/load.cuh"

namespace moed::internal {

struct LaneCodes {
  uint4 codes;  // E2M1 fills only x and y
  uint32_t scale;
};

__device__ __forceinline__ float MaxOrNan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The bits of `set` where `mask` has ones, and else those of `clear`. The compiler would make two
// instructions of it.
__device__ __forceinline__ uint32_t SelectBits(uint32_t mask, uint32_t set, uint32_t clear) {
  asm("lop3.b32 %0, %1, %2, %0, 0xCA;" : "+r"(clear) : "r"(mask), "r"(set));
  return clear;
}

// Bytes of the even values and of the odd ones become nibbles in turn: bits [kLowest, kLowest + 4).
template <int kLowest>
__device__ __forceinline__ uint32_t Nibbles(uint32_t even, uint32_t odd) {
  return SelectBits(0x0F0F0F0FU, even >> kLowest, odd << (4 - kLowest));
}

// For each half of a word, the larger magnitude or NaN, with any sign.
template <class T>
__device__ __forceinline__ uint32_t LargerOfPairs(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 860
  if constexpr (std::is_same_v<T, __half>) {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
#else
  return __vmaxu2(a & 0x7FFF7FFFU, b & 0x7FFF7FFFU);
#endif
}

// Hopper has no conversion to E2M1, so this rounds in F32 and lets the one to E4M3 saturate and
// pack. The magnitudes come times kE2m1Shift, which puts 6 just under E4M3's largest value.
constexpr float kE2m1Shift = 64;

// Eight codes. `signs` has each value's sign in the top bit of its nibble.
__device__ __forceinline__ uint32_t NarrowToE2m1(const float* values, float shifted_factor,
                                                 uint32_t signs) {
  float rounded[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float magnitude = fabsf(__fmul_rn(values[i], shifted_factor));
    // A number 2^22 times as large has E2M1's step as its last place. Below 2 the step is always a
    // half.
    const float guide = fmaxf(magnitude, 1.5F * kE2m1Shift);
    rounded[i % 2][i / 2] = fmaf(guide, 0x1p22F, -fmaf(guide, 0x1p22F, -magnitude));
  }
  // These are 0 for zero, 8 for a half, and otherwise 8 more than the code.
  const uint32_t nibbles = Nibbles<2>(NarrowFour<Format::kFp8E4M3>(rounded[0]),
                                      NarrowFour<Format::kFp8E4M3>(rounded[1]));
  const uint32_t halves = nibbles & ~((nibbles & 0x66666666U) + 0x66666666U) & 0x88888888U;
  return SelectBits(0x77777777U, nibbles, signs) + (halves >> 3);
}

struct RareBlock {
  LaneValues values;
  float magnitude;
  float outer;
  Format format;
  bool rounds_up;
};

// For NaN, infinities and extreme scales. Out of line, so that it does not crowd the common path.
static __device__ __noinline__ LaneCodes EncodeRareBlock(RareBlock block) {
  if (block.outer == 0) return {};
  const Format format = block.format;
  const BlockScale scale = format == Format::kNvfp4 ? Nvfp4Scale(block.magnitude, block.outer)
                           : block.rounds_up        ? CeiledScale(block.magnitude, format)
                                                    : FlooredScale(block.magnitude, format);
  const int bits = 8 / ValuesPerByte(format);
  uint64_t low = 0;
  uint64_t high = 0;
#pragma unroll 1
  for (int i = kLaneValues - 1; i >= 0; --i) {
    const float scaled[8] = {__fmul_rn(block.values[i], scale.factor)};
    const uint32_t code =
        isnan(scaled[0])           ? CodeOfNan(NanProduct(block.values[i], scale.factor), format)
        : format == Format::kMxfp8 ? NarrowFour<Format::kFp8E4M3>(scaled)
                                   : NarrowToE2m1(scaled, kE2m1Shift, signbit(scaled[0]) ? 8 : 0);
    high = high << bits | low >> (64 - bits);
    low = low << bits | code;
  }
  return {BitCast<uint4>(ulonglong2{low, high}), scale.code};
}

// NVFP4's scale for the tensor or the expert. It is 0 for a row that is to be zero.
struct OuterScale {
  static __device__ __forceinline__ OuterScale Of(float value) {
    const bool safe = value >= 1 / SharedDivisor::kSafe && value <= SharedDivisor::kSafe;
    return {value, safe ? SharedDivisor(value).Quotient(1) : NAN};
  }

  float value = 1;
  float inverse = 1;  // NaN sends every block to EncodeRareBlock
};

// Holds what a lane's rows share, whatever their outer scales.
class BlockEncoder {
 public:
  // The whole warp makes one, from a source that it has transformed into `values`.
  template <class T>
  __device__ __forceinline__ BlockEncoder(const QuantizationOptions& options,
                                          const LaneSource<T>& source, const LaneValues& values)
      : format_(options.format), rounds_up_(options.power_of_two), values_(values) {
    uint32_t pairs[kLaneValues / 2];  // of each value, at least the upper byte
    if (source.StaysPacked(options)) {
      memcpy(pairs, source.raw().vectors, sizeof(pairs));
      if constexpr (sizeof(T) == 2) magnitude_ = MagnitudeOfPairs<T>(pairs);
    } else {
      magnitude_ = 0;
#pragma unroll
      for (int i = 0; i < kLaneValues; i += 2) {
        pairs[i / 2] =
            __byte_perm(__float_as_uint(values[i]), __float_as_uint(values[i + 1]), 0x7632);
        magnitude_ = MaxOrNan(magnitude_, MaxOrNan(fabsf(values[i]), fabsf(values[i + 1])));
      }
    }
    if (format_ != Format::kNvfp4) {
      magnitude_ = MaxOrNan(magnitude_, __shfl_xor_sync(kAllLanes, magnitude_, 1));
    }
    signs_ = {SignsOf(pairs), SignsOf(pairs + 4)};
  }

  __device__ __forceinline__ LaneCodes Encode(OuterScale outer) const {
    const BlockScale scale = format_ == Format::kNvfp4 ? QuickNvfp4Scale(outer)
                             : rounds_up_              ? CeiledScale(magnitude_, format_)
                                                       : FlooredScale(magnitude_, format_);
    float factor = format_ == Format::kMxfp8 ? scale.factor : scale.factor * kE2m1Shift;
    if (format_ == Format::kMxfp4 && magnitude_ == 0) factor = 1;  // its own would overflow
    if (!(magnitude_ * factor <= FLT_MAX)) {
      RareBlock block{{}, magnitude_, outer.value, format_, rounds_up_};
      memcpy(block.values, values_, sizeof(block.values));
      return EncodeRareBlock(block);
    }
    if (format_ == Format::kMxfp8) {
      LaneValues scaled;
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) scaled[i] = __fmul_rn(values_[i], factor);
      return {Narrow<Format::kFp8E4M3>(scaled), scale.code};
    }
    return {{NarrowToE2m1(values_, factor, signs_.x), NarrowToE2m1(values_ + 8, factor, signs_.y)},
            scale.code};
  }

 private:
  template <class T>
  static __device__ __forceinline__ float MagnitudeOfPairs(const uint32_t* pairs) {
    const auto of_eight = [](const uint32_t* first) {
      return LargerOfPairs<T>(LargerOfPairs<T>(first[0], first[1]),
                              LargerOfPairs<T>(first[2], first[3]));
    };
    const uint32_t both = LargerOfPairs<T>(of_eight(pairs), of_eight(pairs + 4));
    const uint32_t upper = LargerOfPairs<T>(both, both << 16) & 0x7FFF0000U;
    return std::is_same_v<T, __half> ? F16ToFloat(upper >> 16) : __uint_as_float(upper);
  }

  static __device__ __forceinline__ uint32_t SignsOf(const uint32_t* pairs) {
    const uint32_t low = __byte_perm(pairs[0], pairs[1], 0x7351);
    const uint32_t high = __byte_perm(pairs[2], pairs[3], 0x7351);
    return Nibbles<4>(__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632));
  }

  // A quotient that overflows or loses bits gets the largest or the least scale anyway.
  __device__ __forceinline__ BlockScale QuickNvfp4Scale(OuterScale outer) const {
    const float sixth = SharedDivisor(6, 1.0F / 6).Quotient(magnitude_);
    const Nvfp4Divisor divisor =
        NearestNvfp4Divisor(SharedDivisor(outer.value, outer.inverse).Quotient(sixth));
    return {divisor.code, SharedDivisor(divisor.value).Quotient(outer.inverse)};
  }

  Format format_;
  bool rounds_up_;
  const LaneValues& values_;
  float magnitude_;  // NaN if the block holds one
  uint2 signs_;
};

}  // namespace moed::internal
