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

// A format has:
//
//   kBits                          of one stored value
//   kPairs                         how many pairs of vectors Decode gives at once
//   kUnzips                        how often Unzip must be applied to a pair of inputs, to put them
//                                  in the order of a pair of weights
//   ScalesOf(matrices, e, output)  the scales of a row
//   Decode(bytes, scales, input)   the values in `bytes`, which start at `input`, for PairOf
HWY_INLINE Pair PairOf(Pair decoded, int /*index*/) { return decoded; }

template <DType kType>
struct FloatFormat {
  static constexpr int kBits = 8 * SizeOf(kType);
  static constexpr int kPairs = 1;
  static constexpr int kUnzips = kType == DType::kBF16 ? 1 : 0;

  static const void* ScalesOf(const Matrices& /*matrices*/, int /*expert*/, int /*output*/) {
    return nullptr;
  }
  static HWY_INLINE Pair Decode(const std::byte* bytes, const void* /*scales*/, int /*input*/) {
    if constexpr (kUnzips == 1) return LoadPair<kType>(bytes, 0);
    return {LoadFloats<kType>(bytes, 0), LoadFloats<kType>(bytes, kLanes)};
  }
};

// An E4M3 code shifted into an F16 is the value over 256. Shifting it into an F32 would make
// denormals, which many CPUs multiply a hundred times slower.
struct Fp8Format {
  static constexpr int kBits = 8;
  static constexpr int kPairs = 1;
  static constexpr int kUnzips = 0;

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
  static HWY_INLINE uint32_t ExponentOf(const void* scales, int input) {
    return static_cast<const uint8_t*>(scales)[static_cast<unsigned>(input) / kMxfp4Block];
  }
};

#if HWY_TARGET == HWY_AVX2
// Two pairs as BF16, which takes half as many registers.
struct Bf16Pairs {
  Words both[2];
};

HWY_INLINE Pair PairOf(const Bf16Pairs& decoded, int index) {
  return UnzipBf16(decoded.both[index]);
}

// BF16 holds every code times every scale exactly. AVX2 can look up only bytes among 16 values, so
// the low and the high bytes of those products each have a table.
struct Mxfp4Format : Mxfp4Rows {
  static constexpr int kPairs = 2;
  static constexpr int kUnzips = 2;

  static HWY_INLINE Bf16Pairs Decode(const std::byte* bytes, const void* scales, int input) {
    constexpr hn::ScalableTag<uint8_t> kOctets;
    const Table& table = kTables[ExponentOf(scales, input)];
    const Words twice =
        hn::BitCast(kWords, hn::LoadDup128(kOctets, reinterpret_cast<const uint8_t*>(bytes)));
    const Words shifted = hn::ConcatUpperLower(kWords, hn::ShiftRight<4>(twice), twice);
    const auto codes = hn::BitCast(kOctets, hn::And(shifted, SplatBits(0x0F0F0F0F)));
    const auto low = hn::TableLookupBytes(hn::LoadDup128(kOctets, table.low.data()), codes);
    const auto high = hn::TableLookupBytes(hn::LoadDup128(kOctets, table.high.data()), codes);
    return {{hn::BitCast(kWords, hn::InterleaveLower(kOctets, low, high)),
             hn::BitCast(kWords, hn::InterleaveUpper(kOctets, low, high))}};
  }

 private:
  struct alignas(32) Table {
    std::array<uint8_t, 16> low;
    std::array<uint8_t, 16> high;
  };

  static constexpr auto kTables = [] {
    constexpr std::array kMagnitudes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
    std::array<Table, 256> tables{};
    double scale = 0x1p-127;
    for (Table& table : tables) {
      for (size_t code = 0; code < table.low.size(); ++code) {
        const double product = kMagnitudes[code % 8] * scale;
        // The last scale stands for NaN.
        const float value = &table == &tables.back() ? NAN
                            : product >= 0x1p128     ? INFINITY
                                                     : static_cast<float>(product);
        const uint32_t bits = std::bit_cast<uint32_t>(value) >> 16 | (code & 8) << 12;
        table.low[code] = bits & 0xFF;
        table.high[code] = bits >> 8;
      }
      scale *= 2;
    }
    return tables;
  }();
};
#else
struct Mxfp4Format : Mxfp4Rows {
  static constexpr int kPairs = 1;
  static constexpr int kUnzips = 1;

  static HWY_INLINE Pair Decode(const std::byte* bytes, const void* scales, int input) {
    const uint32_t exponent = ExponentOf(scales, input);
    const Floats scale = FromBits(SplatBits(std::max(exponent << 23, kTwoToMinus127)));
    const auto codes = hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(bytes));
#if HWY_TARGET == HWY_AVX3
    HWY_ALIGN static constexpr float kValues[] = {0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                                  -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
    const Floats table = hn::Mul(hn::Load(kFloats, kValues), scale);
    const Words both = hn::PromoteTo(kWords, codes);
    // The lookup reads the low four bits of each index.
    const Floats even{_mm512_permutexvar_ps(both.raw, table.raw)};
    const Floats odd{_mm512_permutexvar_ps(hn::ShiftRight<4>(both).raw, table.raw)};
    return {even, odd};
#else
    const Halves both = hn::PromoteTo(kHalves, codes);
    return {hn::Mul(TopNibble(hn::ShiftLeft<12>(both)), scale),
            hn::Mul(TopNibble(hn::ShiftLeft<8>(both)), scale)};
#endif
  }

 private:
  static constexpr uint32_t kTwoToMinus127 = 1U << 22;

  // An E2M1 code shifted into an F16 is the value over 2^14.
  static HWY_INLINE Floats TopNibble(Halves bits) {
    const Halves magnitude = hn::And(hn::ShiftRight<3>(bits), hn::Set(kHalves, 0x0E00));
    return hn::Mul(FromF16(hn::OrAnd(magnitude, bits, hn::Set(kHalves, 0x8000))), Splat(0x1p14F));
  }
};
#endif

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
