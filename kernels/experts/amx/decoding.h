// What the formats share, each of which is a decoder into tiles of BF16. A format is made from the
// matrices, and has:
//
//   kBits                     of one stored value
//   Reorder(values)           puts 32 inputs in the order in which Decode gives their weights
//   Start(block)              optional: comes before any of the block's rows are decoded
//   Decode(rows, input, to)   writes the tiles of up to kChunkInputs inputs, kStepBytes apart. The
//                             last one is filled up with zeros
#pragma once

#include <algorithm>
#include <array>

#include "moed/kernels/experts/amx/instructions.h"
#include "moed/kernels/experts/project_stages.h"

namespace moed::internal::amx {

constexpr int kBlockRows = 2 * kTileRows;
constexpr int kChunkInputs = kFp8Block;
constexpr int kChunkSteps = kChunkInputs / kStepInputs;
constexpr int kStepBytes = kBlockRows * kTileRowBytes;
constexpr int kQuarterRows = kBlockRows / 4;

// Consecutive rows of one matrix: a block, or a quarter of one.
struct Rows {
  Rows Quarter(int quarter) const {
    const int before = quarter * kQuarterRows;
    return {expert, first_output + before, std::min(count - before, kQuarterRows), row_bytes,
            values + before * row_bytes};
  }

  // The number of the first among the rows of all experts.
  int64_t First(const Matrices& matrices) const {
    return int64_t{expert} * matrices.outputs + first_output;
  }

  int expert;
  int first_output;
  int count;
  int64_t row_bytes;
  const std::byte* values;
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

// Up to 16 values of any float dtype, and zeros after them.
MOED_AMX_INLINE __m512 LoadFloats(DType dtype, const void* values, int64_t at, int count) {
  const __mmask16 present = FirstLanes(count);
  if (dtype == DType::kF32) {
    return _mm512_maskz_loadu_ps(present, static_cast<const float*>(values) + at);
  }
  const __m256i bits = _mm256_maskz_loadu_epi16(present, static_cast<const uint16_t*>(values) + at);
  if (dtype == DType::kF16) return _mm512_maskz_cvtph_ps(present, bits);
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16));
}

}  // namespace moed::internal::amx
