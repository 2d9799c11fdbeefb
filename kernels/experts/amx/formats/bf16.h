// BF16 weights on AMX, for rows that cannot serve as they are stored.
#pragma once

#include "moed/kernels/experts/amx/decoding.h"

namespace moed::internal::amx {

struct Bf16Format {
  static constexpr int kBits = 16;

  static MOED_AMX_INLINE __m512i Reorder(__m512i values) { return values; }

  MOED_AMX_INLINE void Decode(const Rows& rows, int input, std::byte* to) const {
    const int end = std::min(input + kChunkInputs, matrices.inputs);
    for (; input < end; input += kStepInputs, to += kStepBytes) {
      const __mmask32 present = FirstLanes(end - input);
      const std::byte* from = rows.values + int64_t{2} * input;
      for (int64_t row = 0, count = rows.count; row < count; ++row, from += rows.row_bytes) {
        _mm512_store_si512(to + row * kTileRowBytes, _mm512_maskz_loadu_epi16(present, from));
      }
    }
  }

  const Matrices& matrices;
};

}  // namespace moed::internal::amx
