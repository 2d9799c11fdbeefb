// MXFP4 weights on AMX.
#pragma once

#include <bit>

#include "moed/kernels/experts/amx/nibbles.h"

namespace moed::internal::amx {

class Mxfp4Blocks {
 public:
  static constexpr int kInputs = kMxfp4Block;

  static MOED_AMX_INLINE __m512i Weights(__m512i codes, const uint8_t* scales, int64_t step,
                                         bool /*whole*/) {
    return _mm512_permutexvar_epi16(codes, _mm512_load_si512(&kValues[int64_t{32} * scales[step]]));
  }

 private:
  // For each scale, the 16 values twice over, since the lookup reads five bits.
  alignas(64) static constexpr auto kValues = Tabulate<uint16_t, 256 * 32>([](int i) {
    const int unscaled = std::bit_cast<int>(SmallFloat(i % 8, 1, 1)) >> 16;
    const int scaled = unscaled == 0 ? 0 : std::clamp(unscaled + (i / 32 - 127) * 128, 0, 0x7F80);
    return scaled | (i & 8) << 12;
  });
};

using Mxfp4Format = NibbleFormat<ByteScaledCodes<Mxfp4Blocks>>;

}  // namespace moed::internal::amx
