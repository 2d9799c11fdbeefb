// MXFP4 on x86's vector units. Turning codes into floats takes longer than reading them, so each
// block of 32 inputs is rounded to 8-bit integers, and the codes are multiplied as integers too.
#if defined(MOED_INTEGER_PRODUCTS_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_INTEGER_PRODUCTS_CPU_INL_H_
#undef MOED_INTEGER_PRODUCTS_CPU_INL_H_
#else
#define MOED_INTEGER_PRODUCTS_CPU_INL_H_
#endif

#include "moed/kernels/core/cpu/scratch.h"
#include "moed/kernels/experts/weight_rows_cpu-inl.h"

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

// A step is a vector of codes, of which each lane of sums takes eight. A token is kTerms sets of
// integers, of which the second holds what the first leaves over. VNNI gives the same sums sooner.
template <int kTerms, bool kVnni = false>
class IntegerMxfp4 : public Mxfp4Rows {
 public:
  static constexpr int kStepValues = 8 * kLanes;

  // Turns a row of F32 values, with zeros up to a whole step, into its terms in the same place.
  static void Prepare(float* row, int width) {
    for (int first = 0; first < width; first += kStepValues) {
      HWY_ALIGN float values[kStepValues];
      std::memcpy(values, row + first, sizeof(values));
      for (int term = 0; term < kTerms; ++term) Round(values, TermsAt(row, first)[term]);
    }
  }

  // As MultiplyBlock does for other formats.
  template <int kOutputs, int kTokens>
  static HWY_NOINLINE void Multiply(const WeightRow* rows, int inputs, int64_t ahead,
                                    const float* tokens, int64_t token_pitch, float* to,
                                    int64_t sum_pitch) {
    Floats sums[kOutputs][kTokens];
    for (auto& of_row : sums) {
      for (Floats& sum : of_row) sum = hn::Zero(kFloats);
    }
    const auto codes_of = [&](int r, int64_t input) {
      return reinterpret_cast<const uint8_t*>(rows[r].values) + input / 2;
    };
    const auto scales_of = [&](int r, int64_t input) {
      return static_cast<const uint8_t*>(rows[r].scales) + input / kMxfp4Block;
    };
    int64_t input = 0;
    for (; input + kStepValues <= inputs; input += kStepValues) {
#pragma GCC unroll 4
      for (int r = 0; r < kOutputs; ++r) {
        __builtin_prefetch(codes_of(r, input) + ahead, 0, 2);
        AddStep(codes_of(r, input), scales_of(r, input), tokens + input, token_pitch, sums[r]);
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < kOutputs; ++r) {
      if (input < inputs) {
        uint8_t codes[kStepValues / 2] = {};
        uint8_t scales[kBlocks] = {};
        std::memcpy(codes, codes_of(r, input), (inputs - input) / 2);
        std::memcpy(scales, scales_of(r, input), (inputs - input) / kMxfp4Block);
        AddStep(codes, scales, tokens + input, token_pitch, sums[r]);
      }
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; ++t) {
        to[t * sum_pitch + r] = hn::GetLane(hn::SumOfLanes(kFloats, sums[r][t]));
      }
    }
  }

 private:
  static constexpr int kBlocks = kStepValues / kMxfp4Block;
  static constexpr hn::ScalableTag<uint8_t> kOctets{};
  using Octets = hn::Vec<hn::ScalableTag<uint8_t>>;
  // The instruction takes unsigned weights, so each is twice its value plus this.
  static constexpr uint8_t kLift = 12;

  struct Term {
    int8_t integers[2][4 * kLanes];  // of the even inputs and of the odd ones, as the nibbles are
    float scales[kLanes];
    float lifts[kLanes];  // takes kLift out of a lane's scaled sum
  };
  static_assert(kTerms * sizeof(Term) <= kStepValues * sizeof(float));

  static HWY_INLINE Term* TermsAt(float* row, int input) {
    return reinterpret_cast<Term*>(row + input);
  }

  static HWY_INLINE Floats LaneSums(Octets even, Octets odd, const Term& term) {
    const auto* integers = reinterpret_cast<const decltype(even.raw)*>(term.integers);
#if HWY_TARGET == HWY_AVX3
    if constexpr (kVnni) {
      // Highway's target does not include it, so the compiler would refuse the intrinsic.
      __m512i sums = _mm512_setzero_si512();
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(even.raw), "vm"(integers[0]));
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(odd.raw), "vm"(integers[1]));
      return hn::ConvertTo(kFloats, Ints{sums});
    }
    const __m512i pairs = _mm512_add_epi16(_mm512_maddubs_epi16(even.raw, integers[0]),
                                           _mm512_maddubs_epi16(odd.raw, integers[1]));
    return hn::ConvertTo(kFloats, Ints{_mm512_madd_epi16(pairs, _mm512_set1_epi16(1))});
#else
    const __m256i pairs = _mm256_add_epi16(_mm256_maddubs_epi16(even.raw, integers[0]),
                                           _mm256_maddubs_epi16(odd.raw, integers[1]));
    return hn::ConvertTo(kFloats, Ints{_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))});
#endif
  }

  // Leaves in `values` what the integers miss.
  static HWY_INLINE void Round(float* values, Term& term) {
    constexpr hn::Rebind<int8_t, FloatTag> kIntegers;
    for (int64_t first = 0; first < kStepValues; first += kMxfp4Block) {
      const float scale = ScaleOf(values + first);
      std::fill_n(term.scales + first / 8, kMxfp4Block / 8, scale / 2);
      for (int64_t at = first; at < first + kMxfp4Block; at += kPairValues) {
        Floats rounded[2];
        for (int64_t i = 0; i < 2; ++i) {
          float* own = values + at + i * kLanes;
          rounded[i] = hn::Round(hn::Mul(hn::Load(kFloats, own), Splat(1 / scale)));
          hn::Store(hn::NegMulAdd(rounded[i], Splat(scale), hn::Load(kFloats, own)), kFloats, own);
        }
        const auto [even, odd] = Unzip(rounded[0], rounded[1]);
        hn::StoreU(hn::DemoteTo(kIntegers, hn::NearestInt(even)), kIntegers,
                   term.integers[0] + at / 2);
        hn::StoreU(hn::DemoteTo(kIntegers, hn::NearestInt(odd)), kIntegers,
                   term.integers[1] + at / 2);
      }
    }
    const Octets lift = hn::Set(kOctets, kLift);
    hn::Store(hn::Neg(hn::Mul(LaneSums(lift, lift, term), hn::Load(kFloats, term.scales))), kFloats,
              term.lifts);
  }

  // It has only eight bits, so that the lift comes out exactly. An infinity or a NaN gives a NaN.
  static HWY_INLINE float ScaleOf(const float* block) {
    constexpr uint32_t kLeast = std::bit_cast<uint32_t>(0x1p-110F);
    Words largest = SplatBits(kLeast);
    for (int at = 0; at < kMxfp4Block; at += kLanes) {
      largest = hn::Max(largest, BitsOf(hn::Abs(hn::Load(kFloats, block + at))));
    }
    const float exact = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kWords, largest))) / 127;
    if (!std::isfinite(exact)) return NAN;
    return std::bit_cast<float>((std::bit_cast<uint32_t>(exact) + 0xFFFF) & 0xFFFF0000);
  }

  template <int kTokens>
  static HWY_INLINE void AddStep(const uint8_t* codes, const uint8_t* scales, const float* tokens,
                                 int64_t token_pitch, Floats (&sums)[kTokens]) {
    alignas(16) static constexpr uint8_t kLifted[] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                      12, 11, 10, 9,  8,  6,  4,  0};
    const Octets table = hn::LoadDup128(kOctets, kLifted);
    const Octets both = hn::LoadU(kOctets, codes);
    const Octets even = hn::TableLookupBytes(table, hn::And(both, hn::Set(kOctets, 15)));
    const Octets odd = hn::TableLookupBytes(table, hn::ShiftRight<4>(both));

    // Each lane's third byte takes its block's exponent, and the others become zero.
    HWY_ALIGN static constexpr auto kOwnExponent = [] {
      std::array<uint32_t, kLanes> picks{};
      for (uint32_t lane = 0; lane < kLanes; ++lane) picks[lane] = 0x80008080 | lane / 4 << 16;
      return picks;
    }();
    uint32_t exponents = 0;
    std::memcpy(&exponents, scales, kBlocks);
    const Floats scale = FromBits(hn::ShiftLeft<7>(
        hn::TableLookupBytesOr0(SplatBits(exponents), hn::Load(kWords, kOwnExponent.data()))));
#pragma GCC unroll 8
    for (int i = 0; i < kTokens * kTerms; ++i) {
      const Term& term =
          reinterpret_cast<const Term*>(tokens + i / kTerms * token_pitch)[i % kTerms];
      const Floats sum = hn::MulAdd(LaneSums(even, odd, term), hn::Load(kFloats, term.scales),
                                    hn::Load(kFloats, term.lifts));
      sums[i / kTerms] = hn::MulAdd(sum, scale, sums[i / kTerms]);
    }
  }
};

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
