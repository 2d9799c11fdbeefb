// The 4-bit formats on x86's vector units. Turning codes into floats takes longer than reading
// them, so each run of 16 inputs is rounded to 8-bit integers, and the codes are multiplied as
// integers.
#if defined(MOED_INTEGER_PRODUCTS_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_INTEGER_PRODUCTS_CPU_INL_H_
#undef MOED_INTEGER_PRODUCTS_CPU_INL_H_
#else
#define MOED_INTEGER_PRODUCTS_CPU_INL_H_
#endif

#include "moed/kernels/core/cpu/magnitudes-inl.h"
#include "moed/kernels/experts/nibbles_cpu-inl.h"

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

// Lane i of the result is the sum of the lanes of vectors[i]. Each sum takes its terms in one
// order, however many vectors there are.
template <int kTerms = kLanes, size_t kCount>
HWY_INLINE Floats SumOfEach(const std::array<Floats, kCount>& vectors) {
  if constexpr (kTerms == 1) {
    static_assert(kCount == 1);
    return vectors[0];
  } else {
    std::array<Floats, (kCount + 1) / 2> halved;
#pragma GCC unroll 8
    for (size_t i = 0; i < halved.size(); ++i) {
      const auto [even, odd] = Unzip(vectors[2 * i], vectors[std::min(2 * i + 1, kCount - 1)]);
      halved[i] = hn::Add(even, odd);
    }
    return SumOfEach<kTerms / 2>(halved);
  }
}

// Stores the sum of the lanes of each vector from `kFirst` on, in whole vectors.
template <size_t kFirst = 0, size_t kCount>
HWY_INLINE void StoreSums(const std::array<Floats, kCount>& vectors, float* to) {
  std::array<Floats, std::min<size_t>(kLanes, kCount - kFirst)> some;
#pragma GCC unroll 16
  for (size_t i = 0; i < some.size(); ++i) some[i] = vectors[kFirst + i];
  hn::Store(SumOfEach(some), kFloats, to + kFirst);
  if constexpr (kFirst + kLanes < kCount) StoreSums<kFirst + kLanes>(vectors, to);
}

// A step has a run for each lane.
constexpr int kStepInputs = kRunInputs * kLanes;

constexpr hn::ScalableTag<uint8_t> kOctets;
using Octets = hn::Vec<hn::ScalableTag<uint8_t>>;

// A step of a token, as integers. A token that has more than 8 bits is two such terms, of which the
// second holds what the first leaves over.
struct Term {
  // In the order of a run's nibbles: the even and the odd of its first eight inputs, and of its
  // last.
  Words integers[4];
  Ints lifts;  // takes the codes' lift out of a run's sum, or a zero point of 1
  Floats scales;
};

// Adds the products of each lane's 16 pairs of bytes to `sums`. VNNI gives the same sums sooner.
template <bool kVnni>
HWY_INLINE Ints AddProducts(const Octets (&codes)[4], const Term& term, Ints sums) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kVnni) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      // Highway's target does not include it, so the compiler would refuse the intrinsic.
      asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(codes[i].raw), "vm"(term.integers[i].raw));
    }
    return sums;
  }
#define MOED_X86(name) _mm512_##name
#else
#define MOED_X86(name) _mm256_##name
#endif
  auto pairs = MOED_X86(maddubs_epi16)(codes[0].raw, term.integers[0].raw);
#pragma GCC unroll 3
  for (int i = 1; i < 4; ++i) {
    pairs = MOED_X86(add_epi16)(pairs, MOED_X86(maddubs_epi16)(codes[i].raw, term.integers[i].raw));
  }
  return hn::Add(sums, Ints{MOED_X86(madd_epi16)(pairs, MOED_X86(set1_epi16)(1))});
}

// For values that fit 16 bits, of which `small` is not negative.
HWY_INLINE Ints MultiplyShort(Words small, Ints values) {
  return Ints{MOED_X86(madd_epi16)(small.raw, values.raw)};
}
#undef MOED_X86

// The steps between a run's integers. An infinity or a NaN gives a NaN.
HWY_INLINE Floats StepSizes(const float* values) {
  const Floats largest = GroupMagnitudes<DType::kF32, kRunInputs>(values, 0);
  // Smaller steps would be denormal.
  const Floats sizes = hn::Mul(hn::Max(largest, Splat(0x1p-110F)), Splat(1.0F / 127));
  return hn::Add(sizes, hn::Sub(largest, largest));
}

// Leaves in `values` what the integers miss.
HWY_NOINLINE inline void RoundStep(float* values, int lift, float unit, Term& term) {
  const Floats sizes = StepSizes(values);
  HWY_ALIGN float size_of_run[kLanes];
  HWY_ALIGN float inverse_of_run[kLanes];
  hn::Store(sizes, kFloats, size_of_run);
  hn::Store(hn::Div(Splat(1), sizes), kFloats, inverse_of_run);
  constexpr hn::Rebind<int8_t, FloatTag> kIntegers;
  HWY_ALIGN int8_t integers[kStepInputs];
  for (int at = 0; at < kStepInputs; at += kLanes) {
    const Floats exact = hn::Load(kFloats, values + at);
    const Floats rounded = hn::Round(hn::Mul(exact, Splat(inverse_of_run[at / kRunInputs])));
    hn::Store(hn::NegMulAdd(rounded, Splat(size_of_run[at / kRunInputs]), exact), kFloats,
              values + at);
    hn::Store(hn::DemoteTo(kIntegers, hn::NearestInt(rounded)), kIntegers, integers + at);
  }

  alignas(16) static constexpr uint8_t kAsNibbles[] = {0, 2,  4,  6,  1, 3,  5,  7,
                                                       8, 10, 12, 14, 9, 11, 13, 15};
  const auto runs = [&](int64_t quarter) HWY_ATTR {
    const auto* first = reinterpret_cast<const uint8_t*>(integers) + quarter * 4 * kLanes;
    return hn::BitCast(kFloats, hn::TableLookupBytes(hn::Load(kOctets, first),
                                                     hn::LoadDup128(kOctets, kAsNibbles)));
  };
  const Pair front = Unzip(runs(0), runs(1));
  const Pair back = Unzip(runs(2), runs(3));
  const Pair even = Unzip(front.even, back.even);
  const Pair odd = Unzip(front.odd, back.odd);
  term.integers[0] = BitsOf(even.even);
  term.integers[1] = BitsOf(odd.even);
  term.integers[2] = BitsOf(even.odd);
  term.integers[3] = BitsOf(odd.odd);

  const Octets lifts = hn::Set(kOctets, lift);
  term.lifts = hn::Neg(AddProducts<false>({lifts, lifts, lifts, lifts}, term, hn::Zero(kInts)));
  // A run of zeros would otherwise make a denormal of its weights' scale.
  const Words any = hn::Or(hn::Or(term.integers[0], term.integers[1]),
                           hn::Or(term.integers[2], term.integers[3]));
  const auto empty = hn::RebindMask(kFloats, hn::Eq(any, hn::Zero(kWords)));
  term.scales = hn::Mul(sizes, hn::IfThenZeroElse(empty, Splat(unit)));
}

template <class Format, int kTerms, bool kVnni = false>
class IntegerProducts {
 public:
  static constexpr int kBits = 4;
  using Scales = RunScales<Format>;

  // Turns a row of F32 values, with zeros up to a whole step, into its terms in the same place.
  static void Prepare(float* row, int width) {
    static_assert(kTerms * sizeof(Term) <= kStepInputs * sizeof(float));
    auto* next = reinterpret_cast<Term*>(row);
    for (int first = 0; first < width; first += kStepInputs) {
      HWY_ALIGN float values[kStepInputs];
      std::memcpy(values, row + first, sizeof(values));
      for (int term = 0; term < kTerms; ++term) {
        RoundStep(values, Format::kZeroPoints ? 1 : Format::kLift, Format::kUnit, *next++);
      }
    }
  }

  // As MultiplyBlock does for other formats.
  template <int kOutputs, int kTokens>
  static HWY_NOINLINE void Multiply(const WeightRow* rows, int inputs, int64_t ahead,
                                    const float* tokens, int64_t token_pitch, float* to,
                                    int64_t sum_pitch) {
    std::array<Floats, size_t{kTokens} * kOutputs> sums;
#pragma GCC unroll 32
    for (Floats& sum : sums) sum = hn::Zero(kFloats);
    const auto add_step = [&](int64_t run, auto load) HWY_ATTR {
      const auto* terms = reinterpret_cast<const Term*>(tokens) + run / kLanes * kTerms;
#pragma GCC unroll 4
      for (int r = 0; r < kOutputs; ++r) {
        const auto* codes = reinterpret_cast<const float*>(rows[r].values) + 2 * run;
        // The rows are adjacent, and memory gives them sooner when it is asked in their order.
        const int64_t coming = ahead + (run * kOutputs + int64_t{r} * kLanes) * kRunInputs / 2;
        for (int64_t line = 0; line < kStepInputs / 2; line += kCacheLine) {
          __builtin_prefetch(rows[0].values + coming + line, 0, 2);
        }
        Step step = {.scales = load(rows[r].scales + run, 0, 1)};
        if constexpr (Format::kZeroPoints) {
          step.zero_points = BitsOf(load(rows[r].zero_points + run, 0, 1));
        }
        Unpack(Unzip(load(codes, 0, 2), load(codes, kLanes, 2)), step.codes);
        // The compiler would keep so many tokens for the next row, and spill the sums instead.
        if constexpr (kTokens > 4) asm volatile("" : "+r"(terms));
#pragma GCC unroll 8
        for (int i = 0; i < kTokens * kTerms; ++i) {
          const auto* own = reinterpret_cast<const float*>(terms) + i / kTerms * token_pitch;
          Floats& sum = sums[i / kTerms * kOutputs + r];
          sum = step.AddTo(sum, reinterpret_cast<const Term*>(own)[i % kTerms]);
        }
      }
    };
    const int64_t runs = inputs / kRunInputs;
    int64_t run = 0;
    for (; run + kLanes <= runs; run += kLanes) {
      add_step(run, [](const float* words, int first, int /*words_a_run*/)
                        HWY_ATTR { return hn::LoadU(kFloats, words + first); });
    }
    if (run < runs) {
      add_step(run, [&](const float* words, int first, int words_a_run) HWY_ATTR {
        const int64_t left = std::max<int64_t>((runs - run) * words_a_run - first, 0);
        return hn::MaskedLoad(hn::FirstN(kFloats, left), kFloats, words + first);
      });
    }
    HWY_ALIGN float totals[RoundUp(kTokens * kOutputs, kLanes)];
    StoreSums(sums, totals);
#pragma GCC unroll 8
    for (int64_t t = 0; t < kTokens; ++t) {
      std::memcpy(to + t * sum_pitch, totals + t * kOutputs, kOutputs * sizeof(float));
    }
  }

 private:
  // A step of a row of weights.
  struct Step {
    HWY_INLINE Floats AddTo(Floats sums, const Term& term) const {
      const Ints lifts = Format::kZeroPoints ? MultiplyShort(zero_points, term.lifts) : term.lifts;
      return hn::MulAdd(hn::ConvertTo(kFloats, AddProducts<kVnni>(codes, term, lifts)),
                        hn::Mul(scales, term.scales), sums);
    }

    Floats scales;
    Words zero_points;
    Octets codes[4];
  };

  static HWY_INLINE Octets Lifted(Octets nibbles) {
    if constexpr (requires { Format::kLifted; }) {
      return hn::TableLookupBytes(hn::LoadDup128(kOctets, Format::kLifted), nibbles);
    }
    return nibbles;
  }

  // `words` has the first and the second four bytes of each run.
  static HWY_INLINE void Unpack(const Pair& words, Octets (&codes)[4]) {
    const Octets low = hn::Set(kOctets, 15);
    const Octets first = hn::BitCast(kOctets, words.even);
    const Octets second = hn::BitCast(kOctets, words.odd);
    codes[0] = Lifted(hn::And(first, low));
    codes[1] = Lifted(hn::ShiftRight<4>(first));
    codes[2] = Lifted(hn::And(second, low));
    codes[3] = Lifted(hn::ShiftRight<4>(second));
  }
};

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
