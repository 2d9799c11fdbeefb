// Vector types, and exact conversions between F32 and the narrower formats. Like every -inl.h file,
// it is compiled once for each Highway target.
#if defined(MOED_VECTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_VECTORS_INL_H_
#undef MOED_VECTORS_INL_H_
#else
#define MOED_VECTORS_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "hwy/highway.h"
#include "moed/kernels/core/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using IntTag = hn::RebindToSigned<FloatTag>;
using WordTag = hn::RebindToUnsigned<FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;
using Words = hn::Vec<WordTag>;
using Halves = hn::Vec<hn::Rebind<uint16_t, FloatTag>>;

constexpr FloatTag kFloats;
constexpr IntTag kInts;
constexpr WordTag kWords;
constexpr hn::Rebind<uint16_t, FloatTag> kHalves;
constexpr hn::Rebind<uint8_t, FloatTag> kBytes;
constexpr hn::ScalableTag<uint16_t> kShorts;  // a whole vector, so twice as many
constexpr int kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Floats Splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Words SplatBits(uint32_t bits) { return hn::Set(kWords, bits); }
HWY_INLINE Words BitsOf(Floats values) { return hn::BitCast(kWords, values); }
HWY_INLINE Floats FromBits(Words bits) { return hn::BitCast(kFloats, bits); }

// a * b + c with one rounding, which Highway's MulAdd does not promise.
HWY_INLINE Floats Fma(Floats a, Floats b, Floats c) {
#if HWY_NATIVE_FMA && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  return hn::MulAdd(a, b, c);
#else
  float lanes[3][kLanes];
  hn::StoreU(a, kFloats, lanes[0]);
  hn::StoreU(b, kFloats, lanes[1]);
  hn::StoreU(c, kFloats, lanes[2]);
  for (int i = 0; i < kLanes; ++i) lanes[0][i] = std::fma(lanes[0][i], lanes[1][i], lanes[2][i]);
  return hn::LoadU(kFloats, lanes[0]);
#endif
}

// Rounds magnitudes to a small float format whose least normal number is 2^kMinExponent, and gives
// their codes in the low 16 bits. Adding a number whose last place is the format's makes the
// hardware round to nearest even; that number's own low bits cancel the exponent's bias.
template <int kMantissaBits, int kMinExponent>
HWY_INLINE Words SmallFloatCodes(Floats magnitudes) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kLeastExponent = 127 + kMinExponent;
  constexpr uint32_t kUnbias = -kLeastExponent % (1U << (16 - kMantissaBits));
  const Words binade =
      hn::Max(hn::And(BitsOf(magnitudes), SplatBits(0x7F800000)), SplatBits(kLeastExponent << 23));
  const Floats sum = hn::MulAdd(FromBits(binade), Splat((1 << kDropped) + kUnbias), magnitudes);
  return hn::Add(BitsOf(sum), hn::ShiftRight<kDropped>(binade));
}

// Highway's own F16 conversions are IEEE's only where they are single instructions.
#if (HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2) && !defined(HWY_DISABLE_F16C)
constexpr hn::Rebind<hwy::float16_t, FloatTag> kF16s;

HWY_INLINE Floats FromF16(Halves bits) { return hn::PromoteTo(kFloats, hn::BitCast(kF16s, bits)); }
HWY_INLINE Halves ToF16(Floats values) { return hn::BitCast(kHalves, hn::DemoteTo(kF16s, values)); }
#else
HWY_INLINE Floats FromF16(Halves bits) {
  const Words wide = hn::ShiftLeft<16>(hn::PromoteTo(kWords, bits));
  const Floats scaled = hn::Mul(FromBits(hn::ShiftRight<4>(hn::Add(wide, wide))), Splat(0x1p112F));
  const Floats special = hn::IfThenElseZero(hn::Ge(scaled, Splat(65536)), Splat(INFINITY));
  return hn::CopySignToAbs(hn::Or(scaled, special), FromBits(wide));
}

HWY_INLINE Halves ToF16(Floats values) {
  const Words codes = SmallFloatCodes<10, -14>(hn::Min(hn::Abs(values), Splat(65536)));
  const Words bits = hn::OrAnd(codes, hn::ShiftRight<16>(BitsOf(values)), SplatBits(0x8000));
  const auto is_nan = hn::RebindMask(kWords, hn::IsNaN(values));
  return hn::TruncateTo(kHalves, hn::IfThenElse(is_nan, SplatBits(0x7FFF), bits));
}
#endif

// Every NaN becomes the one that the GPU's arithmetic makes.
HWY_INLINE Floats KeepNaNs(Floats source, Floats result, uint32_t nan_bits = 0x7FFFFFFF) {
  return hn::IfThenElse(hn::IsNaN(source), FromBits(SplatBits(nan_bits)), result);
}

// The nearest values of kType, as F32.
template <DType kType>
HWY_INLINE Floats RoundTo(Floats values) {
  if constexpr (kType == DType::kBF16) {
    const Words odd = hn::And(hn::ShiftRight<16>(BitsOf(values)), SplatBits(1));
    const Words carried = hn::Add(hn::Add(BitsOf(values), SplatBits(0x7FFF)), odd);
    return KeepNaNs(values, FromBits(hn::And(carried, SplatBits(0xFFFF0000))), 0x7FFF0000);
  } else if constexpr (kType == DType::kF16) {
    return FromF16(ToF16(values));
  } else {
    return values;
  }
}

template <DType kType>
HWY_INLINE Floats LoadFloats(const void* from, int64_t at) {
  if constexpr (kType == DType::kF32) {
    return hn::LoadU(kFloats, static_cast<const float*>(from) + at);
  } else {
    const Halves bits = hn::LoadU(kHalves, static_cast<const uint16_t*>(from) + at);
    if constexpr (kType == DType::kF16) return FromF16(bits);
    return FromBits(hn::ShiftLeft<16>(hn::PromoteTo(kWords, bits)));
  }
}

// Reads only `count` values, which are fewer than kLanes. The other lanes are zero.
template <DType kType>
HWY_INLINE Floats LoadLastFloats(const void* from, int64_t at, int count) {
  float padded[kLanes] = {};
  constexpr size_t kSize = SizeOf(kType);
  std::memcpy(padded, static_cast<const std::byte*>(from) + at * kSize,
              std::clamp(count, 0, kLanes) * kSize);
  return LoadFloats<kType>(padded, 0);
}

// The even and the odd positions of two consecutive vectors.
struct Pair {
  Floats even;
  Floats odd;
};

HWY_INLINE Pair Unzip(Floats first, Floats second) {
#if HWY_TARGET == HWY_SCALAR
  return {first, second};
#else
  return {hn::ConcatEven(kFloats, second, first), hn::ConcatOdd(kFloats, second, first)};
#endif
}

// Each word holds two BF16 values.
HWY_INLINE Pair UnzipBf16(Words both) {
  return {FromBits(hn::ShiftLeft<16>(both)), FromBits(hn::And(both, SplatBits(0xFFFF0000)))};
}

template <DType kType>
HWY_INLINE Pair LoadPair(const void* from, int64_t at) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kType == DType::kBF16) {
    return UnzipBf16(
        hn::BitCast(kWords, hn::LoadU(kShorts, static_cast<const uint16_t*>(from) + at)));
  }
#endif
  return Unzip(LoadFloats<kType>(from, at), LoadFloats<kType>(from, at + kLanes));
}

template <DType kType>
HWY_INLINE void StoreFloats(Floats values, void* to, int64_t at) {
  if constexpr (kType == DType::kF32) {
    hn::StoreU(KeepNaNs(values, values), kFloats, static_cast<float*>(to) + at);
  } else if constexpr (kType == DType::kF16) {
    hn::StoreU(ToF16(KeepNaNs(values, values)), kHalves, static_cast<uint16_t*>(to) + at);
  } else {
    const Words bits = hn::ShiftRight<16>(BitsOf(RoundTo<kType>(values)));
    hn::StoreU(hn::TruncateTo(kHalves, bits), kHalves, static_cast<uint16_t*>(to) + at);
  }
}

// Calls the instance of a function template that matches a float dtype known only at run time.
#ifndef MOED_FOR_FLOAT_TYPE
#define MOED_FOR_FLOAT_TYPE(dtype, function, ...)                 \
  ((dtype) == DType::kBF16  ? function<DType::kBF16>(__VA_ARGS__) \
   : (dtype) == DType::kF16 ? function<DType::kF16>(__VA_ARGS__)  \
                            : function<DType::kF32>(__VA_ARGS__))
#endif

template <DType kType>
HWY_NOINLINE void WidenAs(const void* from, int64_t first, int count, float* to) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    hn::StoreU(LoadFloats<kType>(from, first + i), kFloats, to + i);
  }
  if (i < count) hn::StoreU(LoadLastFloats<kType>(from, first + i, count - i), kFloats, to + i);
}

// Converts `count` values, from index `first` on, to F32. Zeros fill the last vector of `to`.
inline void Widen(DType dtype, const void* from, int64_t first, int count, float* to) {
  MOED_FOR_FLOAT_TYPE(dtype, WidenAs, from, first, count, to);
}

template <DType kType>
HWY_NOINLINE void NarrowAs(const float* from, int count, void* to, int first) {
  for (int i = 0; i < count; i += kLanes) {
    StoreFloats<kType>(hn::LoadU(kFloats, from + i), to, first + i);
  }
}

// Rounds `count` values into `to`, from index `first` on. Reads and writes whole vectors.
inline void Narrow(DType dtype, const float* from, int count, void* to, int first) {
  MOED_FOR_FLOAT_TYPE(dtype, NarrowAs, from, count, to, first);
}

template <DType kType>
HWY_NOINLINE void WeighAs(float weight, float* values, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats product = hn::Mul(hn::LoadU(kFloats, values + i), Splat(weight));
    hn::StoreU(RoundTo<kType>(product), kFloats, values + i);
  }
}

// Multiplies whole vectors by `weight`, and rounds the products to `dtype`.
inline void Weigh(DType dtype, float weight, float* values, int count) {
  MOED_FOR_FLOAT_TYPE(dtype, WeighAs, weight, values, count);
}

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
