// What the 4-bit formats share on a CPU. Each row is seen as runs of 16 inputs that have one F32
// scale, whatever the format's groups and scales are, so that the same kernels serve them all.
#if defined(MOED_NIBBLES_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_NIBBLES_CPU_INL_H_
#undef MOED_NIBBLES_CPU_INL_H_
#else
#define MOED_NIBBLES_CPU_INL_H_
#endif

#include "moed/kernels/core/cpu/rows-inl.h"
#include "moed/kernels/core/cpu/scratch.h"
#include "moed/kernels/experts/weight_rows_cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

constexpr int kRunInputs = 16;

// A 4-bit format has:
//
//   kLifted          optional: a number up to 24 for each code, which is otherwise the code itself
//   kLift, kUnit     that number n stands for (n - kLift) * kUnit
//   kZeroPoints      whether each group has a lift of its own
//   FromTop(halves)  the values of the top nibbles, before any zero point
//   WidenScales(matrices, first, count, to), which may fill the last vector of `to`
//
// This gives all but the last to the formats of E2M1 codes.
struct E2m1Codes {
  alignas(16) static constexpr uint8_t kLifted[] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                    12, 11, 10, 9,  8,  6,  4,  0};
  static constexpr int kLift = 12;
  static constexpr float kUnit = 0.5F;
  static constexpr bool kZeroPoints = false;

  // An E2M1 code shifted into an F16 is the value over 2^14.
  static HWY_INLINE Floats FromTop(Halves bits) {
    const Halves magnitude = hn::And(hn::ShiftRight<3>(bits), hn::Set(kHalves, 0x0E00));
    return hn::Mul(FromF16(hn::OrAnd(magnitude, bits, hn::Set(kHalves, 0x8000))), Splat(0x1p14F));
  }
};

HWY_INLINE Words WordsOfBytes(const uint8_t* bytes) {
  return hn::PromoteTo(kWords, hn::LoadU(kBytes, bytes));
}

// `widen` makes a vector of the bytes at a pointer.
template <class Function>
HWY_INLINE void WidenBytes(const void* bytes, int64_t first, int count, float* to, Function widen) {
  const uint8_t* from = static_cast<const uint8_t*>(bytes) + first;
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) hn::Store(widen(from + i), kFloats, to + i);
  if (i == count) return;
  uint8_t last[kLanes] = {};
  std::memcpy(last, from + i, static_cast<size_t>(count) % kLanes);
  hn::Store(widen(last), kFloats, to + i);
}

// The scales and zero points of some rows, which are numbered among those of all experts.
HWY_INLINE void PrefetchGroups(const Matrices& matrices, int64_t first_row, int rows) {
  const int64_t groups = matrices.inputs / matrices.group;
  const int64_t size = SizeOf(matrices.scale_dtype);
  Prefetch(matrices.scales, first_row * groups * size, rows * groups * size);
  if (matrices.zero_points != nullptr) {
    Prefetch(matrices.zero_points, first_row * groups, rows * groups);
  }
}

template <class Format>
class RunScales {
 public:
  explicit RunScales(const Matrices& matrices)
      : matrices_(matrices),
        row_groups_(matrices.inputs / matrices.group),
        group_runs_(matrices.group / kRunInputs),
        pitch_(RoundUp(kMostBlockOutputs * row_groups_ * group_runs_ + kLanes, kLanes)),
        room_(3 * pitch_) {
    for (int lane = 0; lane < kLanes; ++lane) group_of_lane_[lane] = lane / group_runs_;
  }

  void Find(int expert, int first_output, std::span<WeightRow> rows) const {
    const int64_t first = (int64_t{expert} * matrices_.outputs + first_output) * row_groups_;
    const int count = static_cast<int>(rows.size()) * row_groups_;
    float* scales = room_.data();
    float* zero_points = scales + pitch_;
    float* of_groups = zero_points + pitch_;
    Format::WidenScales(matrices_, first, count, group_runs_ == 1 ? scales : of_groups);
    if (group_runs_ > 1) GiveToRuns(of_groups, count, scales);
    if constexpr (Format::kZeroPoints) {
      WidenBytes(matrices_.zero_points, first, count, of_groups,
                 [](const uint8_t* bytes) HWY_ATTR { return FromBits(WordsOfBytes(bytes)); });
      GiveToRuns(of_groups, count, zero_points);
    }
    int64_t run = 0;
    for (WeightRow& row : rows) {
      row.scales = scales + run;
      row.zero_points = zero_points + run;
      run += int64_t{row_groups_} * group_runs_;
    }
  }

 private:
  HWY_INLINE void GiveToRuns(const float* of_groups, int groups, float* to) const {
    if (kLanes % group_runs_ == 0) {
      const auto picks = hn::SetTableIndices(kFloats, group_of_lane_);
      const int step = kLanes / group_runs_;
      for (int group = 0; group < groups; group += step, to += kLanes) {
        hn::Store(hn::TableLookupLanes(hn::LoadU(kFloats, of_groups + group), picks), kFloats, to);
      }
      return;
    }
    const int runs = group_runs_;
    for (int group = 0; group < groups; ++group, to += runs) {
      const Floats value = Splat(of_groups[group]);
      for (int run = 0; run < runs; run += kLanes) hn::StoreU(value, kFloats, to + run);
    }
  }

  const Matrices& matrices_;
  int row_groups_;
  int group_runs_;
  int64_t pitch_;
  Scratch<float> room_;
  int32_t group_of_lane_[kLanes];
};

// A 4-bit format as F32 values, for a CPU with no integer kernel. Its pairs lie within a run.
template <class Format>
struct DecodedNibbles {
  static constexpr int kBits = 4;
  static constexpr bool kUnzipped = true;
  using Scales = RunScales<Format>;

  static HWY_INLINE Pair Decode(const std::byte* bytes, const WeightRow& row, int input) {
    const unsigned run = static_cast<unsigned>(input) / kRunInputs;
    const auto value = [&](Halves top) HWY_ATTR {
      Floats code = Format::FromTop(top);
      if constexpr (Format::kZeroPoints) {
        code = hn::Sub(code, Splat(static_cast<float>(BitCast<int32_t>(row.zero_points[run]))));
      }
      return hn::Mul(code, Splat(row.scales[run]));
    };
    const Halves both =
        hn::PromoteTo(kHalves, hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(bytes)));
    return {value(hn::ShiftLeft<12>(both)), value(hn::ShiftLeft<8>(both))};
  }
};

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
