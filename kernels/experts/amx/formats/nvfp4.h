// NVFP4 weights on AMX. A code times its scale has six bits, so BF16 holds it exactly.
#pragma once

#include <bit>

#include "moed/kernels/experts/amx/nibbles.h"

namespace moed::internal::amx {

// A step has two blocks, and each has half of the table.
class Nvfp4Blocks {
 public:
  static constexpr int kInputs = kNvfp4Block;

  static MOED_AMX_INLINE __m512i Weights(__m512i codes, const uint8_t* scales, int64_t step,
                                         bool whole) {
    const __m512i table = _mm512_inserti64x4(_mm512_castsi256_si512(ValuesFor(scales[2 * step])),
                                             ValuesFor(whole ? scales[2 * step + 1] : 0), 1);
    // The last 64 bits of each lane are the second block's.
    const __m512i halves = _mm512_maskz_set1_epi16(0xF0F0F0F0, 16);
    return _mm512_permutexvar_epi16((codes & _mm512_set1_epi16(15)) | halves, table);
  }

 private:
  alignas(64) static constexpr auto kValues = Tabulate<uint16_t, 256 * 16>([](int i) {
    const int scale = i / 16;
    const float magnitude = SmallFloat(i % 8, 1, 1) * SmallFloat(scale % 128, 3, 7);
    return std::bit_cast<int>(magnitude) >> 16 | ((i << 12 ^ scale << 8) & 0x8000);
  });

  static MOED_AMX_INLINE __m256i ValuesFor(int64_t scale) {
    return _mm256_load_si256(reinterpret_cast<const __m256i*>(kValues.data()) + scale);
  }
};

using Nvfp4Format = NibbleFormat<ByteScaledCodes<Nvfp4Blocks>>;

}  // namespace moed::internal::amx
