// The largest magnitudes of groups of floats. Magnitudes order as their bits do, so they are
// compared without being widened. These functions read whole vectors.
#if defined(MOED_MAGNITUDES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_MAGNITUDES_INL_H_
#undef MOED_MAGNITUDES_INL_H_
#else
#define MOED_MAGNITUDES_INL_H_
#endif

#include <type_traits>

#include "moed/kernels/core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

// Bits of magnitudes, whose largest is that of `count` values from `first` on.
template <DType kType, bool kFiniteOnly>
HWY_INLINE Ints LaneMaxima(const void* values, int64_t first, int count) {
  using Bits = std::conditional_t<kType == DType::kF32, int32_t, int16_t>;
  constexpr hn::ScalableTag<Bits> kTag;
  constexpr int64_t kStep = hn::MaxLanes(kTag);
  constexpr Bits kInfinity = kType == DType::kF32   ? 0x7F800000
                             : kType == DType::kF16 ? 0x7C00
                                                    : 0x7F80;
  const auto magnitudes_at = [&](int64_t i) HWY_ATTR {
    const auto bits = hn::And(hn::LoadU(kTag, static_cast<const Bits*>(values) + first + i),
                              hn::Set(kTag, hwy::LimitsMax<Bits>()));
    return kFiniteOnly ? hn::IfThenElseZero(hn::Lt(bits, hn::Set(kTag, kInfinity)), bits) : bits;
  };
  auto largest = hn::Zero(kTag);
  int64_t i = 0;
  for (; i + 4 * kStep <= count; i += 4 * kStep) {
    largest = hn::Max(largest, hn::Max(magnitudes_at(i), magnitudes_at(i + kStep)));
    largest = hn::Max(largest, hn::Max(magnitudes_at(i + 2 * kStep), magnitudes_at(i + 3 * kStep)));
  }
  for (; i + kStep <= count; i += kStep) largest = hn::Max(largest, magnitudes_at(i));
  if (i < count) {
    largest = hn::Max(largest, hn::IfThenElseZero(hn::FirstN(kTag, count - i), magnitudes_at(i)));
  }
  if constexpr (kType == DType::kF32) {
    return largest;
  } else if constexpr (kLanes == 1) {
    return hn::Set(kInts, hn::GetLane(largest));
  } else {
    const Ints both = hn::BitCast(kInts, largest);
    return hn::Max(hn::ShiftRight<16>(both), hn::And(both, hn::Set(kInts, 0xFFFF)));
  }
}

template <DType kType>
HWY_INLINE Floats MagnitudesOf(Ints bits) {
  if constexpr (kType == DType::kF16) return FromF16(hn::DemoteTo(kHalves, bits));
  return hn::BitCast(kFloats, kType == DType::kBF16 ? hn::ShiftLeft<16>(bits) : bits);
}

// NaN if any value is, unless kFiniteOnly passes over infinities and NaN.
template <DType kType, bool kFiniteOnly = false>
HWY_NOINLINE float LargestMagnitude(const void* values, int count, int first = 0) {
  const Ints maxima = LaneMaxima<kType, kFiniteOnly>(values, first, count);
  return hn::GetLane(MagnitudesOf<kType>(hn::MaxOfLanes(kInts, maxima)));
}

// Lane i of the result is the largest of vectors[i]. Reducing them together takes a fraction of
// the steps.
template <int kCount>
HWY_INLINE Ints MaxOfEach(const Ints* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const Pair pair = Unzip(hn::BitCast(kFloats, MaxOfEach<kCount / 2>(vectors)),
                            hn::BitCast(kFloats, MaxOfEach<kCount / 2>(vectors + kCount / 2)));
    return hn::Max(hn::BitCast(kInts, pair.even), hn::BitCast(kInts, pair.odd));
  }
}

// The largest magnitudes of up to kLanes groups from `first` on, the last of which ends at `end`.
template <DType kType>
HWY_INLINE Floats GroupMagnitudes(const void* values, int first, int end, int group_size) {
  Ints maxima[kLanes];
  for (Ints& group : maxima) {
    const int count = std::min(group_size, end - first);
    group = count > 0 ? LaneMaxima<kType, false>(values, first, count) : hn::Zero(kInts);
    first += count;
  }
  return MagnitudesOf<kType>(MaxOfEach<kLanes>(maxima));
}

// The same for kLanes whole groups of a usual size, where every loop unrolls. Where a vector holds
// several groups, the reduction ends sooner and so keeps them apart.
template <DType kType, int kGroupSize>
HWY_INLINE Floats GroupMagnitudes(const void* values, int64_t first) {
  constexpr int kRun = std::max(kGroupSize, kLanes * 4 / SizeOf(kType));
  constexpr int kRuns = kLanes * kGroupSize / kRun;
  Ints maxima[kRuns];
  for (int64_t i = 0; i < kRuns; ++i) {
    maxima[i] = LaneMaxima<kType, false>(values, first + i * kRun, kRun);
  }
  return MagnitudesOf<kType>(MaxOfEach<kRuns>(maxima));
}

// Writes each group's largest finite magnitude, in whole vectors. False if any value is not finite.
template <DType kType>
HWY_NOINLINE bool FindMagnitudes(const void* values, int count, int group_size, float* magnitudes) {
  bool finite = true;
  const int batch = kLanes * group_size;
  for (int first = 0, group = 0; first < count; first += batch, group += kLanes) {
    const int whole_size = first + batch <= count ? group_size : 0;
    const Floats largest = whole_size == 128 ? GroupMagnitudes<kType, 128>(values, first)
                           : whole_size == 32
                               ? GroupMagnitudes<kType, 32>(values, first)
                               : GroupMagnitudes<kType>(values, first, count, group_size);
    hn::StoreU(largest, kFloats, magnitudes + group);
    finite = finite && hn::AllTrue(kFloats, hn::IsFinite(largest));
  }
  for (int first = 0; !finite && first < count; first += group_size) {
    *magnitudes++ =
        LargestMagnitude<kType, true>(values, std::min(group_size, count - first), first);
  }
  return finite;
}

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
