// NVFP4 weights on a CPU. Their global scale is applied as a scale for each row.
#if defined(MOED_FORMATS_NVFP4_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_FORMATS_NVFP4_CPU_INL_H_
#undef MOED_FORMATS_NVFP4_CPU_INL_H_
#else
#define MOED_FORMATS_NVFP4_CPU_INL_H_
#endif

#include "moed/kernels/experts/formats/fp8_cpu-inl.h"
#include "moed/kernels/experts/nibbles_cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

struct Nvfp4Format : E2m1Codes {
  static HWY_INLINE void WidenScales(const Matrices& matrices, int64_t first, int count,
                                     float* to) {
    WidenBytes(matrices.scales, first, count, to, [](const uint8_t* codes) HWY_ATTR {
      return hn::Mul(E4m3Over256(codes), Splat(256));
    });
  }
};

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
