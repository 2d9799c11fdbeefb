// Block FP8 weights on AMX.
#pragma once

#include "moed/kernels/experts/amx/decoding.h"

namespace moed::internal::amx {

// A chunk has one scale, so its 128 magnitudes are scaled and rounded once. The codes then look up
// the low and the high bytes of their values.
struct Fp8Format {
  static constexpr int kBits = 8;

  static MOED_AMX_INLINE __m512i Reorder(__m512i values) { return values; }

  MOED_AMX_INLINE void Decode(const Rows& rows, int input, std::byte* to) const {
    const int64_t block =
        matrices.Fp8ScaleRow(rows.expert, rows.first_output) * CeilDiv(matrices.inputs, kFp8Block) +
        input / kFp8Block;
    const __m512 scale = _mm512_set1_ps(static_cast<const float*>(matrices.scales)[block]);
    const __m512i even_bytes = _mm512_loadu_si512(kEvenBytes.data());
    const __m512i odd_bytes = _mm512_add_epi8(even_bytes, _mm512_set1_epi8(1));
    __m512i lows[2];
    __m512i highs[2];
    for (int64_t i = 0; i < 2; ++i) {
      const __m512i first = Scaled(64 * i, scale);
      const __m512i second = Scaled(64 * i + 32, scale);
      lows[i] = _mm512_permutex2var_epi8(first, even_bytes, second);
      highs[i] = _mm512_permutex2var_epi8(first, odd_bytes, second);
    }
    // Interleaving the bytes works within lanes of 16, which this order makes up for.
    const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    const int end = std::min(input + kChunkInputs, matrices.inputs);
    for (; input < end; input += 2 * kStepInputs, to += int64_t{2} * kStepBytes) {
      const __mmask64 present = FirstLanes(end - input);
      const std::byte* from = rows.values + input;
      for (int64_t row = 0, count = rows.count; row < count; ++row, from += rows.row_bytes) {
        const __m512i codes =
            _mm512_permutexvar_epi64(order, _mm512_maskz_loadu_epi8(present, from));
        const __m512i low = _mm512_permutex2var_epi8(lows[0], codes, lows[1]);
        const __m512i high = _mm512_permutex2var_epi8(highs[0], codes, highs[1]) ^
                             (codes & _mm512_set1_epi8(INT8_MIN));
        _mm512_store_si512(to + row * kTileRowBytes, _mm512_unpacklo_epi8(low, high));
        _mm512_store_si512(to + row * kTileRowBytes + kStepBytes, _mm512_unpackhi_epi8(low, high));
      }
    }
  }

  const Matrices& matrices;

 private:
  static constexpr auto kMagnitudes =
      Tabulate<float, 128>([](int code) { return SmallFloat(code, 3, 7); });
  static constexpr auto kEvenBytes = Tabulate<uint8_t, 64>([](int i) { return 2 * i; });

  static MOED_AMX_INLINE __m512i Scaled(int64_t first, __m512 scale) {
    return RoundToBf16(_mm512_loadu_ps(&kMagnitudes[first]) * scale,
                       _mm512_loadu_ps(&kMagnitudes[first + 16]) * scale);
  }
};

}  // namespace moed::internal::amx
