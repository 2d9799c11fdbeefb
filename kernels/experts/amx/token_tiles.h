#pragma once

#include <optional>

#include "moed/kernels/core/cpu/scratch.h"
#include "moed/kernels/experts/amx/decoding.h"
#include "moed/kernels/experts/input_order.h"

namespace moed::internal::amx {

constexpr int kTileColumns = 16;

// What rounding to BF16 takes from each value.
MOED_AMX_INLINE __m512 Remainder(__m512 values) {
  const auto rounded = reinterpret_cast<__m256i>(_mm512_cvtneps_pbh(values));
  return values - _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(rounded), 16));
}

// A group's tokens as tiles. A BF16 token is one column, and any other is two that add up to it.
class TokenTiles {
 public:
  TokenTiles(const Operand& source, int rows)
      : planes_(source.planes_per_row()),
        columns_(rows * planes_),
        steps_(CeilDiv(source.width, kStepInputs)),
        bytes_(int64_t{columns_} * steps_ * kTileRowBytes) {}

  int planes() const { return planes_; }
  int columns() const { return columns_; }
  int steps() const { return steps_; }

  // The tiles of the 16 columns from `first` on follow each other. With fewer columns their rows
  // overlap, and the unused sums take whatever that puts in their columns.
  std::byte* Start(int first) const { return &bytes_[int64_t{first} * steps_ * kTileRowBytes]; }
  int64_t Pitch(int first) const { return int64_t{4} * std::min(columns_ - first, kTileColumns); }

  // In the order in which one half of the group's matrix takes its inputs.
  template <class Format>
  MOED_AMX_TARGET void Fill(const ProjectStage& stage, const RowGroup& group, int half) const {
    const int width = stage.source.width;
    std::optional<Scratch<uint16_t>> reordered;
    Operand source = stage.source;
    if (stage.matrices.order != nullptr)
      source.values = reordered.emplace(int64_t{kTileColumns} * width).data();
    for (int first = 0; first < columns_; first += kTileColumns) {
      const int count = std::min(columns_ - first, kTileColumns);
      int64_t starts[kTileColumns];
      for (int i = 0; i < count; ++i) {
        starts[i] = int64_t{stage.SourceRow(group.first_row + (first + i) / planes_)} * width;
        if (!reordered) continue;
        // Only INT4 has an order, and it takes only BF16 tokens.
        constexpr uint16_t kNan = 0x7FC0;
        const auto* token = static_cast<const uint16_t*>(stage.source.values) + starts[i];
        starts[i] = int64_t{i} * width;
        PutInOrder(stage.matrices, group.expert, half, token, kNan, &(*reordered)[starts[i]]);
      }
      std::byte* to = Start(first);
      const int64_t pitch = Pitch(first);
      __m512i values[kTileColumns] = {};
      for (int input = 0; input < width; input += kStepInputs) {
        for (int i = 0; i < count; ++i) {
          values[i] = Format::Reorder(Load(source, starts[i], input, i % 2));
        }
        if (count == 1) {
          _mm512_store_si512(to, values[0]);
        } else {
          Transpose(values);
          for (int row = 0; row < kTileRows; ++row)
            _mm512_storeu_si512(to + row * pitch, values[row]);
        }
        to += kTileRows * pitch;
      }
    }
  }

 private:
  static MOED_AMX_INLINE __m512i Load(const Operand& source, int64_t start, int input, int plane) {
    const int left = source.width - input;
    if (source.dtype == DType::kBF16) {
      return _mm512_maskz_loadu_epi16(FirstLanes(left),
                                      static_cast<const uint16_t*>(source.values) + start + input);
    }
    const __m512 first = LoadFloats(source.dtype, source.values, start + input, left);
    const __m512 second = LoadFloats(source.dtype, source.values, start + input + 16, left - 16);
    return plane == 0 ? RoundToBf16(first, second)
                      : RoundToBf16(Remainder(first), Remainder(second));
  }

  int planes_;
  int columns_;
  int steps_;
  Scratch<std::byte> bytes_;
};

}  // namespace moed::internal::amx
