// The Hadamard transform, of 32 values at a time. Every pass pairs even positions with odd ones and
// puts the sums before the differences. That rotates the bits of a position, so five equal passes
// are the butterflies of stride 1, 2, 4, 8 and 16, and they end in the natural order. For blocks
// of 16 the fifth pass only moves values. Larger blocks go on with strides of whole vectors.
#if defined(MOED_HADAMARD_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_HADAMARD_CPU_INL_H_
#undef MOED_HADAMARD_CPU_INL_H_
#else
#define MOED_HADAMARD_CPU_INL_H_
#endif

#include "moed/kernels/core/cpu/magnitudes-inl.h"
#include "moed/kernels/core/cpu/vectors-inl.h"
#include "moed/kernels/quantize/quantize_stages.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

constexpr int kPassValues = 32;
constexpr int kBlockVectors = kPassValues / kLanes;
constexpr int kBlockPairs = kBlockVectors / 2;
// Blocks that go through the passes together, to hide the latency of each: half the registers.
constexpr int kBlocksAtOnce = kLanes == 16 ? 8 : std::max(kLanes / 4, 1);

using Block = Floats[kBlockVectors];

template <DType kType>
struct ExactRounding {
  static HWY_INLINE Floats Round(Floats values) { return RoundTo<kType>(values); }
};

// Rounds to nearest even in two instructions: v (s - 1) is rounded where v is to be, and taking it
// from the exact v s leaves v. With s + 1, a value just under a power of two would be rounded too
// coarsely. This knows no overflow, and makes +0 of -0.
template <DType kType>
struct QuickRounding {
  static constexpr float kSplit = kType == DType::kBF16 ? 0x1p16F : 0x1p13F;
  static constexpr float kLargestSum = kType == DType::kBF16 ? 0x1p105F : 64000;

  static HWY_INLINE Floats Round(Floats values) {
    return hn::MulSub(values, Splat(kSplit), hn::Mul(values, Splat(kSplit - 1)));
  }
};

template <class Rounding>
HWY_INLINE void Butterfly(const Pair& pair, int index, Block& block) {
  block[index] = Rounding::Round(hn::Add(pair.even, pair.odd));
  block[index + kBlockPairs] = Rounding::Round(hn::Sub(pair.even, pair.odd));
}

template <class Rounding>
HWY_INLINE void Pass(Block& block) {
  Pair pairs[kBlockPairs];
  for (int64_t i = 0; i < kBlockPairs; ++i) pairs[i] = Unzip(block[2 * i], block[2 * i + 1]);
  for (int i = 0; i < kBlockPairs; ++i) Butterfly<Rounding>(pairs[i], i, block);
}

HWY_INLINE void PassWithoutSums(Block& block) {
  Pair pairs[kBlockPairs];
  for (int64_t i = 0; i < kBlockPairs; ++i) pairs[i] = Unzip(block[2 * i], block[2 * i + 1]);
  for (int i = 0; i < kBlockPairs; ++i) {
    block[i] = pairs[i].even;
    block[i + kBlockPairs] = pairs[i].odd;
  }
}

template <DType kType, class Rounding, int kBlocks>
HWY_INLINE void RotateBlocks(const void* from, int64_t first, int size, float* to) {
  Block blocks[kBlocks];
  for (int64_t i = 0; i < int64_t{kBlocks} * kBlockPairs; ++i) {
    Butterfly<Rounding>(LoadPair<kType>(from, first + 2 * i * kLanes), i % kBlockPairs,
                        blocks[i / kBlockPairs]);
  }
  for (int stride = 2; stride < std::min(size, kPassValues); stride *= 2) {
    HWY_UNROLL(8)
    for (Block& block : blocks) Pass<Rounding>(block);
  }
  if (size < kPassValues) {
    HWY_UNROLL(8)
    for (Block& block : blocks) PassWithoutSums(block);
  }
  for (int64_t i = 0; i < int64_t{kBlocks} * kBlockVectors; ++i) {
    hn::StoreU(blocks[i / kBlockVectors][i % kBlockVectors], kFloats, to + first + i * kLanes);
  }
}

template <class Rounding>
HWY_INLINE void WidePass(int stride, int count, float* values) {
  for (int i = 0; i < count / 2; i += kLanes) {
    float* low = values + i + (i & -stride);
    const Floats a = hn::LoadU(kFloats, low);
    const Floats b = hn::LoadU(kFloats, low + stride);
    hn::StoreU(Rounding::Round(hn::Add(a, b)), kFloats, low);
    hn::StoreU(Rounding::Round(hn::Sub(a, b)), kFloats, low + stride);
  }
}

// Reads and writes `count` values rounded up to 32, in blocks of `size`.
template <DType kType, class Rounding>
HWY_NOINLINE void RotateWith(const void* from, int count, int size, float* to) {
  constexpr int kStep = kBlocksAtOnce * kPassValues;
  int i = 0;
  for (; i + kStep <= count; i += kStep) {
    RotateBlocks<kType, Rounding, kBlocksAtOnce>(from, i, size, to);
  }
  for (; i < count; i += kPassValues) RotateBlocks<kType, Rounding, 1>(from, i, size, to);
  for (int stride = kPassValues; stride < size; stride *= 2) WidePass<Rounding>(stride, count, to);
}

template <DType kRounding>
void RotateAs(float* values, int count, int size) {
  RotateWith<DType::kF32, ExactRounding<kRounding>>(values, count, size, values);
}

// Transforms in place, rounding each butterfly to `rounding`.
inline void Rotate(DType rounding, float* values, int count, int size) {
  MOED_FOR_FLOAT_TYPE(rounding, RotateAs, values, count, size);
}

// Widen and Rotate at once, rounding to kType. Does nothing and is false where that could differ.
template <DType kType>
bool TryRotateQuickly(const void* from, int count, int size, float* to) {
  if (count % kPassValues != 0) return false;  // it would read past the values
  if constexpr (kType == DType::kF32) {
    RotateWith<kType, ExactRounding<kType>>(from, count, size, to);
  } else {
    const auto* bits = static_cast<const int16_t*>(from);
    // A block's first value is added into every result, so no result is -0 unless that value is.
    for (int i = 0; i < count; i += size) {
      if (bits[i] == INT16_MIN) return false;
    }
    if (!(LargestMagnitude<kType>(from, count) * size <= QuickRounding<kType>::kLargestSum)) {
      return false;
    }
    RotateWith<kType, QuickRounding<kType>>(from, count, size, to);
  }
  return true;
}

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
