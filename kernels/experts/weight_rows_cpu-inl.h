// Each weight format as a row that is decoded to F32 in registers, two vectors at a time.
#if defined(MOED_WEIGHT_ROWS_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_WEIGHT_ROWS_CPU_INL_H_
#undef MOED_WEIGHT_ROWS_CPU_INL_H_
#else
#define MOED_WEIGHT_ROWS_CPU_INL_H_
#endif

#include <array>
#include <bit>

#include "moed/kernels/core/cpu/vectors-inl.h"
#include "moed/kernels/experts/project_stages.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

constexpr int kPairValues = 2 * kLanes;

struct WeightRow {
  const std::byte* values;
  const void* scales;
};

// A format has:
//
//   kBits                          of one stored value
//   kUnzipped                      whether a pair is the even and the odd values, not two halves
//   ScalesOf(matrices, e, output)  the scales of a row
//   Decode(bytes, scales, input)   the values in `bytes`, which start at `input`
template <DType kType>
struct FloatFormat {
  static constexpr int kBits = 8 * SizeOf(kType);
  static constexpr bool kUnzipped = kType == DType::kBF16;

  static const void* ScalesOf(const Matrices& /*matrices*/, int /*expert*/, int /*output*/) {
    return nullptr;
  }
  static HWY_INLINE Pair Decode(const std::byte* bytes, const void* /*scales*/, int /*input*/) {
    if constexpr (kUnzipped) return LoadPair<kType>(bytes, 0);
    return {LoadFloats<kType>(bytes, 0), LoadFloats<kType>(bytes, kLanes)};
  }
};

// An E4M3 code shifted into an F16 is the value over 256. Shifting it into an F32 would make
// denormals, which many CPUs multiply a hundred times slower.
struct Fp8Format {
  static constexpr int kBits = 8;
  static constexpr bool kUnzipped = false;

  static const void* ScalesOf(const Matrices& matrices, int expert, int output) {
    return static_cast<const float*>(matrices.scales) +
           matrices.Fp8ScaleRow(expert, output) * CeilDiv(matrices.inputs, kFp8Block);
  }
  static HWY_INLINE Pair Decode(const std::byte* bytes, const void* scales, int input) {
    const Floats scale =
        Splat(256 * static_cast<const float*>(scales)[static_cast<unsigned>(input) / kFp8Block]);
    return {hn::Mul(Over256(bytes), scale), hn::Mul(Over256(bytes + kLanes), scale)};
  }

 private:
  static HWY_INLINE Floats Over256(const std::byte* bytes) {
    const auto codes =
        hn::LoadU(hn::Rebind<int8_t, FloatTag>(), reinterpret_cast<const int8_t*>(bytes));
    const Halves wide = hn::BitCast(kHalves, hn::PromoteTo(hn::Rebind<int16_t, FloatTag>(), codes));
    return FromF16(hn::And(hn::ShiftLeft<7>(wide), hn::Set(kHalves, 0xBF80)));
  }
};

struct Mxfp4Rows {
  static constexpr int kBits = 4;

  static const void* ScalesOf(const Matrices& matrices, int expert, int output) {
    return static_cast<const uint8_t*>(matrices.scales) +
           (int64_t{expert} * matrices.outputs + output) * (matrices.inputs / kMxfp4Block);
  }
};

struct Mxfp4Format : Mxfp4Rows {
  static constexpr bool kUnzipped = true;

  static HWY_INLINE Pair Decode(const std::byte* bytes, const void* scales, int input) {
    const uint32_t exponent =
        static_cast<const uint8_t*>(scales)[static_cast<unsigned>(input) / kMxfp4Block];
    const Floats scale = FromBits(SplatBits(std::max(exponent << 23, kTwoToMinus127)));
    const auto codes = hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(bytes));
    const Halves both = hn::PromoteTo(kHalves, codes);
    return {hn::Mul(TopNibble(hn::ShiftLeft<12>(both)), scale),
            hn::Mul(TopNibble(hn::ShiftLeft<8>(both)), scale)};
  }

 private:
  static constexpr uint32_t kTwoToMinus127 = 1U << 22;

  // An E2M1 code shifted into an F16 is the value over 2^14.
  static HWY_INLINE Floats TopNibble(Halves bits) {
    const Halves magnitude = hn::And(hn::ShiftRight<3>(bits), hn::Set(kHalves, 0x0E00));
    return hn::Mul(FromF16(hn::OrAnd(magnitude, bits, hn::Set(kHalves, 0x8000))), Splat(0x1p14F));
  }
};

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
