// The decoder that the 4-bit formats share. A step's 16 bytes are loaded into all four lanes of a
// vector, and lane n takes nibble n of each 16 bits. A lookup in a table that has the step's scale
// in it then gives the values.
#pragma once

#include "moed/kernels/experts/amx/decoding.h"

namespace moed::internal::amx {

// `Codes` is made from the matrices, and has:
//
//   Start(block)            optional, as for any format
//   At(rows, input)         a cursor at the chunk of the first of these rows
//
// Its cursor has:
//
//   Weights(codes, step, whole)   the BF16 values of the lowest nibble of each 16 bits. A step that
//                                 is not whole has only its first 16 inputs
//   NextRow()
template <class Codes>
class NibbleFormat : public Codes {
 public:
  static constexpr int kBits = 4;

  using Codes::Codes;

  static MOED_AMX_INLINE __m512i Reorder(__m512i values) {
    static constexpr auto kOrder = Tabulate<uint16_t, 32>([](int i) { return i % 8 * 4 + i / 8; });
    return _mm512_permutexvar_epi16(_mm512_loadu_si512(kOrder.data()), values);
  }

  MOED_AMX_INLINE void Decode(const Rows& rows, int input, std::byte* to) const {
    const int left = static_cast<int>(2 * rows.row_bytes) - input;
    auto cursor = Codes::At(rows, input);
    const std::byte* from = rows.values + input / 2;
    const int64_t row_bytes = rows.row_bytes;
    const std::byte* end = to + int64_t{rows.count} * kTileRowBytes;
    if (left >= kChunkInputs) {
      for (; to < end; to += kTileRowBytes, from += row_bytes, cursor.NextRow()) {
#pragma GCC unroll 4
        for (int64_t step = 0; step < kChunkSteps; ++step) {
          const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + step);
          _mm512_store_si512(to + step * kStepBytes, cursor.Weights(Spread(bytes), step, true));
        }
      }
      return;
    }
    for (; to < end; to += kTileRowBytes, from += row_bytes, cursor.NextRow()) {
      for (int64_t step = 0; step * kStepInputs < left; ++step) {
        const bool whole = (step + 1) * kStepInputs <= left;
        const auto* at = reinterpret_cast<const __m128i*>(from) + step;
        const __m128i bytes = whole ? _mm_loadu_si128(at) : _mm_loadl_epi64(at);
        _mm512_store_si512(to + step * kStepBytes, cursor.Weights(Spread(bytes), step, whole));
      }
    }
  }

 private:
  static MOED_AMX_INLINE __m512i Spread(__m128i bytes) {
    static constexpr auto kShifts = Tabulate<uint16_t, 32>([](int i) { return i / 8 * 4; });
    return _mm512_srlv_epi16(_mm512_broadcast_i32x4(bytes), _mm512_loadu_si512(kShifts.data()));
  }
};

// The codes of a format that has one byte of scale for each block of inputs. `Blocks` has kInputs,
// the size of a block, and Weights(codes, scales, step, whole), where the scales are the chunk's.
template <class Blocks>
class ByteScaledCodes {
 public:
  explicit ByteScaledCodes(const Matrices& matrices) : matrices_(matrices) {}

  struct Cursor {
    MOED_AMX_INLINE __m512i Weights(__m512i codes, int64_t step, bool whole) const {
      return Blocks::Weights(codes, scales, step, whole);
    }

    void NextRow() { scales += row_blocks; }

    const uint8_t* scales;
    int64_t row_blocks;
  };

  Cursor At(const Rows& rows, int input) const {
    const int64_t row_blocks = matrices_.inputs / Blocks::kInputs;
    return {static_cast<const uint8_t*>(matrices_.scales) + rows.First(matrices_) * row_blocks +
                input / Blocks::kInputs,
            row_blocks};
  }

 private:
  const Matrices& matrices_;
};

}  // namespace moed::internal::amx
