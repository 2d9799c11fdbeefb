// MXFP4 weights on a CPU.
#if defined(MOED_FORMATS_MXFP4_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_FORMATS_MXFP4_CPU_INL_H_
#undef MOED_FORMATS_MXFP4_CPU_INL_H_
#else
#define MOED_FORMATS_MXFP4_CPU_INL_H_
#endif

#include "moed/kernels/experts/nibbles_cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

struct Mxfp4Format : E2m1Codes {
  // The least scale becomes zero, since 2^-127 is a denormal and so slow to multiply by.
  static HWY_INLINE void WidenScales(const Matrices& matrices, int64_t first, int count,
                                     float* to) {
    WidenBytes(matrices.scales, first, count, to, [](const uint8_t* exponents) HWY_ATTR {
      return FromBits(hn::ShiftLeft<23>(WordsOfBytes(exponents)));
    });
  }
};

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
