// A weight format as rows that are decoded to F32 in registers, two vectors at a time.
#if defined(MOED_WEIGHT_ROWS_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_WEIGHT_ROWS_CPU_INL_H_
#undef MOED_WEIGHT_ROWS_CPU_INL_H_
#else
#define MOED_WEIGHT_ROWS_CPU_INL_H_
#endif

#include <array>
#include <span>

#include "moed/kernels/core/cpu/vectors-inl.h"
#include "moed/kernels/experts/project_stages.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

constexpr int kPairValues = 2 * kLanes;
constexpr int kMostBlockOutputs = 4;

struct WeightRow {
  const std::byte* values = nullptr;
  const float* scales = nullptr;
  const float* zero_points = nullptr;  // the bits of integers
};

// A format has:
//
//   kBits                      of one stored value
//   kUnzipped                  whether a pair is the even and the odd values, not two halves
//   Scales{matrices}           whose Find(expert, first_output, rows) gives consecutive rows, up to
//                              kMostBlockOutputs of them, their scales until the next Find
//   Decode(bytes, row, input)  the values in `bytes`, which start at `input`
template <DType kType>
struct FloatFormat {
  static constexpr int kBits = 8 * SizeOf(kType);
  static constexpr bool kUnzipped = kType == DType::kBF16;

  struct Scales {
    void Find(int /*expert*/, int /*first_output*/, std::span<WeightRow> /*rows*/) const {}

    const Matrices& matrices;
  };

  static HWY_INLINE Pair Decode(const std::byte* bytes, const WeightRow& /*row*/, int /*input*/) {
    if constexpr (kUnzipped) return LoadPair<kType>(bytes, 0);
    return {LoadFloats<kType>(bytes, 0), LoadFloats<kType>(bytes, kLanes)};
  }
};

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
