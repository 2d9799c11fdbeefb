// Block FP8 weights on a CPU.
#if defined(MOED_FORMATS_FP8_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_FORMATS_FP8_CPU_INL_H_
#undef MOED_FORMATS_FP8_CPU_INL_H_
#else
#define MOED_FORMATS_FP8_CPU_INL_H_
#endif

#include "moed/kernels/experts/weight_rows_cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

// An E4M3 code shifted into an F16 is the value over 256. Shifting it into an F32 would make
// denormals, which many CPUs multiply a hundred times slower.
HWY_INLINE Floats E4m3Over256(const void* bytes) {
  const auto codes = hn::LoadU(hn::Rebind<int8_t, FloatTag>(), static_cast<const int8_t*>(bytes));
  const Halves wide = hn::BitCast(kHalves, hn::PromoteTo(hn::Rebind<int16_t, FloatTag>(), codes));
  return FromF16(hn::And(hn::ShiftLeft<7>(wide), hn::Set(kHalves, 0xBF80)));
}

struct Fp8Format {
  static constexpr int kBits = 8;
  static constexpr bool kUnzipped = false;

  struct Scales {
    void Find(int expert, int first_output, std::span<WeightRow> rows) const {
      for (WeightRow& row : rows) {
        row.scales =
            static_cast<const float*>(matrices.scales) +
            matrices.Fp8ScaleRow(expert, first_output++) * CeilDiv(matrices.inputs, kFp8Block);
      }
    }

    const Matrices& matrices;
  };

  static HWY_INLINE Pair Decode(const std::byte* bytes, const WeightRow& row, int input) {
    const Floats scale = Splat(256 * row.scales[static_cast<unsigned>(input) / kFp8Block]);
    return {hn::Mul(E4m3Over256(bytes), scale), hn::Mul(E4m3Over256(bytes + kLanes), scale)};
  }
};

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
