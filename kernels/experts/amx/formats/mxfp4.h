// MXFP4 weights on AMX.
#pragma once

#include <bit>

#include "moed/kernels/experts/amx/nibbles.h"

namespace moed::internal::amx {

class Mxfp4Codes {
 public:
  explicit Mxfp4Codes(const Matrices& matrices) : matrices_(matrices) {}

  struct Cursor {
    MOED_AMX_INLINE __m512i Weights(__m512i codes, int64_t step, bool /*whole*/) const {
      return _mm512_permutexvar_epi16(codes,
                                      _mm512_load_si512(&kValues[int64_t{32} * scales[step]]));
    }

    void NextRow() { scales += row_blocks; }

    const uint8_t* scales;
    int64_t row_blocks;
  };

  Cursor At(const Rows& rows, int input) const {
    const int64_t row_blocks = matrices_.inputs / kMxfp4Block;
    return {static_cast<const uint8_t*>(matrices_.scales) + rows.First(matrices_) * row_blocks +
                input / kMxfp4Block,
            row_blocks};
  }

 private:
  // For each scale, the 16 values twice over, since the lookup reads five bits.
  alignas(64) static constexpr auto kValues = Tabulate<uint16_t, 256 * 32>([](int i) {
    const int unscaled = std::bit_cast<int>(SmallFloat(i % 8, 1, 1)) >> 16;
    const int scaled = unscaled == 0 ? 0 : std::clamp(unscaled + (i / 32 - 127) * 128, 0, 0x7F80);
    return scaled | (i & 8) << 12;
  });

  const Matrices& matrices_;
};

using Mxfp4Format = NibbleFormat<Mxfp4Codes>;

}  // namespace moed::internal::amx
