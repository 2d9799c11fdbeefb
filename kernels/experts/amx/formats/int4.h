// INT4 weights on AMX. Each weight times its scale is rounded to BF16, so this suits only BF16
// tokens.
#pragma once

#include "moed/kernels/core/cpu/scratch.h"
#include "moed/kernels/experts/amx/nibbles.h"

namespace moed::internal::amx {

// A step's table is its 16 possible weights in F32, of which the lookup takes the upper halves.
template <bool kZeroPoints>
class Int4Codes {
 public:
  explicit Int4Codes(const Matrices& matrices)
      : matrices_(matrices),
        row_groups_(matrices.inputs / matrices.group),
        scales_(kBlockRows * row_groups_ * (kZeroPoints ? 2 : 1)),
        group_of_step_(RoundUp(matrices.inputs / kStepInputs, kChunkSteps)) {
    const int group_steps = matrices.group / kStepInputs;
    int32_t* next = group_of_step_.data();
    for (int group = 0; group < row_groups_; ++group) next = std::fill_n(next, group_steps, group);
    std::fill_n(next, kChunkSteps - 1, 0);
  }

  MOED_AMX_INLINE void Start(const Rows& block) {
    // Taking the upper half rounds toward zero. This adds about half of the last place first, and
    // never a whole one, so a weight that BF16 can hold stays exact.
    constexpr float kRounding = 1 + 0x1.6p-9F;
    first_output_ = block.first_output;
    const int64_t first = block.First(matrices_) * row_groups_;
    const int count = block.count * static_cast<int>(row_groups_);
    const DType dtype = matrices_.scale_dtype;
    const void* stored = matrices_.scales;
    float* scales = scales_.data();
    for (int i = 0; i < count; i += 16) {
      _mm512_store_ps(scales + i, LoadFloats(dtype, stored, first + i, count - i) * kRounding);
      if constexpr (kZeroPoints) {
        const __m128i points =
            _mm_maskz_loadu_epi8(FirstLanes(count - i), matrices_.zero_points + first + i);
        _mm512_store_ps(scales + kBlockRows * row_groups_ + i,
                        _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(points)));
      }
    }
  }

  struct Cursor {
    MOED_AMX_INLINE __m512i Weights(__m512i codes, int64_t step, bool /*whole*/) const {
      const __m512 numbers = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
      const float zero_point = kZeroPoints ? zero_points[groups[step]] : 8;
      const __m512 table = (numbers - zero_point) * scales[groups[step]];
      // Code c is at word 2 c + 1.
      const __m512i words = _mm512_shldi_epi16(codes, _mm512_set1_epi16(INT16_MIN), 1);
      return _mm512_permutexvar_epi16(words, _mm512_castps_si512(table));
    }

    void NextRow() {
      scales += row_groups;
      if constexpr (kZeroPoints) zero_points += row_groups;
    }

    const float* scales;
    const float* zero_points;
    int64_t row_groups;
    int64_t groups[kChunkSteps];
  };

  Cursor At(const Rows& rows, int input) const {
    const float* scales = &scales_[(rows.first_output - first_output_) * row_groups_];
    const int32_t* groups = &group_of_step_[input / kStepInputs];
    return {scales,
            kZeroPoints ? scales + kBlockRows * row_groups_ : nullptr,
            row_groups_,
            {groups[0], groups[1], groups[2], groups[3]}};
  }

 private:
  const Matrices& matrices_;
  int64_t row_groups_;
  int first_output_ = 0;
  Scratch<float> scales_;  // of the block, and then its zero points
  Scratch<int32_t> group_of_step_;
};

template <bool kZeroPoints>
using Int4Format = NibbleFormat<Int4Codes<kZeroPoints>>;

}  // namespace moed::internal::amx
