// Each weight format as a decoder into tiles of BF16. A format has:
//
//   kBits                     of one stored value
//   Reorder(values)           puts 32 inputs in the order in which Decode gives their weights
//   Decode(slab, input, to)   writes the tiles of up to kChunkInputs inputs, kStepBytes apart. The
//                             last one is filled up with zeros
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "moed/kernels/experts/amx/instructions.h"
#include "moed/kernels/experts/project_stages.h"

namespace moed::internal::amx {

constexpr int kChunkInputs = kFp8Block;
constexpr int kChunkSteps = kChunkInputs / kStepInputs;
constexpr int kStepBytes = 2 * kTileBytes;  // the tiles of two slabs alternate

// Up to 16 rows of one matrix, which lie in one block of FP8 scales.
struct Slab {
  const Matrices& matrices;
  int expert;
  int first_output;
  int outputs;
  int64_t row_bytes;
  const std::byte* values;

  // Its first (0) or its second (1) eight rows.
  Slab Half(int half) const {
    const int first = half * kTileRows / 2;
    return {matrices,
            expert,
            first_output + first,
            std::min(outputs - first, kTileRows / 2),
            row_bytes,
            values + first * row_bytes};
  }
};

struct Bf16Format {
  static constexpr int kBits = 16;

  static MOED_AMX_INLINE __m512i Reorder(__m512i values) { return values; }

  static MOED_AMX_INLINE void Decode(const Slab& slab, int input, std::byte* to) {
    const int end = std::min(input + kChunkInputs, slab.matrices.inputs);
    for (; input < end; input += kStepInputs, to += kStepBytes) {
      const __mmask32 present = FirstLanes(end - input);
      const std::byte* from = slab.values + int64_t{2} * input;
      for (int64_t row = 0, rows = slab.outputs; row < rows; ++row, from += slab.row_bytes) {
        _mm512_store_si512(to + row * kTileRowBytes, _mm512_maskz_loadu_epi16(present, from));
      }
    }
  }
};

// The value of a code without its sign, in a float format that has no infinities.
constexpr float SmallFloat(int code, int mantissa_bits, int bias) {
  const int exponent = code >> mantissa_bits;
  const int mantissa = code % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
  return static_cast<float>(mantissa << std::max(exponent, 1)) / (1 << (bias + mantissa_bits));
}

template <class Value, int kCount, class Function>
constexpr std::array<Value, kCount> Tabulate(Function function) {
  std::array<Value, kCount> table{};
  for (int i = 0; i < kCount; ++i) table[i] = function(i);
  return table;
}

// A chunk has one scale, so its 128 magnitudes are scaled and rounded once. The codes then look up
// the low and the high bytes of their values.
struct Fp8Format {
  static constexpr int kBits = 8;

  static MOED_AMX_INLINE __m512i Reorder(__m512i values) { return values; }

  static MOED_AMX_INLINE void Decode(const Slab& slab, int input, std::byte* to) {
    const Matrices& matrices = slab.matrices;
    const int64_t block =
        matrices.Fp8ScaleRow(slab.expert, slab.first_output) * CeilDiv(matrices.inputs, kFp8Block) +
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
      const std::byte* from = slab.values + input;
      for (int64_t row = 0, rows = slab.outputs; row < rows; ++row, from += slab.row_bytes) {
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

 private:
  static constexpr auto kMagnitudes =
      Tabulate<float, 128>([](int code) { return SmallFloat(code, 3, 7); });
  static constexpr auto kEvenBytes = Tabulate<uint8_t, 64>([](int i) { return 2 * i; });

  static MOED_AMX_INLINE __m512i Scaled(int64_t first, __m512 scale) {
    return RoundToBf16(_mm512_loadu_ps(&kMagnitudes[first]) * scale,
                       _mm512_loadu_ps(&kMagnitudes[first + 16]) * scale);
  }
};

// A block's 16 bytes are loaded into all four lanes of a vector, and lane n takes nibble n of each
// 16 bits. A lookup in the table of the block's scale then gives the values.
struct Mxfp4Format {
  static constexpr int kBits = 4;

  static MOED_AMX_INLINE __m512i Reorder(__m512i values) {
    static constexpr auto kOrder = Tabulate<uint16_t, 32>([](int i) { return i % 8 * 4 + i / 8; });
    return _mm512_permutexvar_epi16(_mm512_loadu_si512(kOrder.data()), values);
  }

  static MOED_AMX_INLINE void Decode(const Slab& slab, int input, std::byte* to) {
    const int64_t blocks = slab.matrices.inputs / kMxfp4Block;
    const int steps = std::min<int>(kChunkSteps, blocks - input / kMxfp4Block);
    const uint8_t* scales =
        static_cast<const uint8_t*>(slab.matrices.scales) +
        (int64_t{slab.expert} * slab.matrices.outputs + slab.first_output) * blocks +
        input / kMxfp4Block;
    static constexpr auto kShifts = Tabulate<uint16_t, 32>([](int i) { return i / 8 * 4; });
    const __m512i shifts = _mm512_loadu_si512(kShifts.data());
    const std::byte* from = slab.values + input / 2;
    for (int left = slab.outputs; left > 0; --left) {
#pragma GCC unroll 4
      for (int64_t step = 0; step < kChunkSteps; ++step) {
        if (step >= steps) break;
        const __m512i codes =
            _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + step));
        const __m512i table = _mm512_load_si512(&kValues[int64_t{32} * scales[step]]);
        _mm512_store_si512(to + step * kStepBytes,
                           _mm512_permutexvar_epi16(_mm512_srlv_epi16(codes, shifts), table));
      }
      from += blocks * kMxfp4Block / 2;
      scales += blocks;
      to += kTileRowBytes;
    }
  }

 private:
  // For each scale, the 16 values twice over, since the lookup reads five bits.
  alignas(64) static constexpr auto kValues = Tabulate<uint16_t, 256 * 32>([](int i) {
    const int unscaled = std::bit_cast<int>(SmallFloat(i % 8, 1, 1)) >> 16;
    const int scaled = unscaled == 0 ? 0 : std::clamp(unscaled + (i / 32 - 127) * 128, 0, 0x7F80);
    return scaled | (i & 8) << 12;
  });
};

}  // namespace moed::internal::amx
