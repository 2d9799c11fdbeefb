// INT4 weights on a CPU.
#if defined(MOED_FORMATS_INT4_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_FORMATS_INT4_CPU_INL_H_
#undef MOED_FORMATS_INT4_CPU_INL_H_
#else
#define MOED_FORMATS_INT4_CPU_INL_H_
#endif

#include "moed/kernels/experts/nibbles_cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

template <bool kHasZeroPoints>
struct Int4Format {
  static constexpr int kLift = kHasZeroPoints ? 0 : 8;
  static constexpr float kUnit = 1;
  static constexpr bool kZeroPoints = kHasZeroPoints;

  static HWY_INLINE Floats FromTop(Halves bits) {
    const Ints codes = hn::PromoteTo(kInts, hn::ShiftRight<12>(bits));
    return hn::ConvertTo(kFloats, hn::Sub(codes, hn::Set(kInts, kLift)));
  }

  static HWY_INLINE void WidenScales(const Matrices& matrices, int64_t first, int count,
                                     float* to) {
    Widen(matrices.scale_dtype, matrices.scales, first, count, to);
  }
};

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
