// Quantizes floats to block FP8 while they load. Each block's largest magnitude becomes 448.
#include <algorithm>
#include <bit>
#include <cmath>

#include "moed/kernels/core/host_device.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/models/weights/formats/planners.h"

namespace moed::internal {
namespace {

// To nearest even.
uint8_t E4m3Of(float value) {
  const float size = std::abs(value);
  const auto bits = std::bit_cast<uint32_t>(size);
  const uint32_t normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
  // The last place of 2^14 is the least denormal, 2^-9.
  const uint32_t denormal = std::bit_cast<uint32_t>(size + 0x1p14F) & 15;
  const uint32_t code = bits < std::bit_cast<uint32_t>(0x1p-6F) ? denormal : normal;
  return std::min(code, 0x7EU) | (std::bit_cast<uint32_t>(value) >> 24 & 0x80);
}

// Gives the scale.
float RoundBlock(const float* weights, int64_t rows, int64_t columns, int64_t pitch,
                 uint8_t* codes) {
  // A GPU cannot multiply by much smaller scales.
  auto largest = std::bit_cast<int32_t>(0x1p-64F);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = row * pitch; i < row * pitch + columns; ++i) {
      largest = std::max(largest, std::bit_cast<int32_t>(weights[i]) & INT32_MAX);
    }
  }
  const float scale = std::bit_cast<float>(largest) / 448;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = row * pitch; i < row * pitch + columns; ++i) {
      codes[i] = E4m3Of(weights[i] / scale);
    }
  }
  return scale;
}

absl::Status RoundToFp8(const Piece& piece, size_t scales_start) {
  MOED_ASSIGN_OR_RETURN(const std::vector<float> weights, FiniteWeights(piece));
  const int64_t columns = piece.matrix.columns;
  std::vector<uint8_t> codes(weights.size());
  std::vector<float> scales;
  for (int64_t row = 0; row < piece.rows; row += kFp8Block) {
    for (int64_t column = 0; column < columns; column += kFp8Block) {
      const int64_t first = row * columns + column;
      scales.push_back(RoundBlock(&weights[first], std::min<int64_t>(kFp8Block, piece.rows - row),
                                  std::min<int64_t>(kFp8Block, columns - column), columns,
                                  &codes[first]));
    }
  }
  MOED_RETURN_IF_ERROR(piece.WriteRows(codes));
  const int64_t earlier = piece.first_row / kFp8Block * CeilDiv(columns, kFp8Block);
  return piece.write(scales_start + earlier * sizeof(float), std::as_bytes(std::span(scales)));
}

}  // namespace

ExpertMatrices PlanRoundedToFp8(LayerBuilder& builder, const MatrixSource& source,
                                const std::vector<StoredMatrix>& floats) {
  const int halves = source.halves ? 2 : 1;
  const int64_t rows = source.out / halves;
  const std::vector<int64_t> blocks = Fp8ScalesShape(source);
  const ExpertMatrices matrices = {
      AllocateStack(builder, source, DType::kF8E4M3, {source.out, source.in}),
      AllocateStack(builder, source, DType::kF32, blocks)};
  for (int64_t i = 0; i < halves * std::ssize(floats); ++i) {
    const int64_t value_bytes = rows * source.in;
    const int64_t scale_bytes = blocks[0] / halves * blocks[1] * 4;
    const size_t scales_start = OffsetOf(matrices.scales) + i * scale_bytes;
    builder.Add({floats[i / halves].Rows(i % halves * rows, rows),
                 OffsetOf(matrices.values) + i * value_bytes, value_bytes + scale_bytes,
                 [scales_start](const Piece& piece) { return RoundToFp8(piece, scales_start); },
                 kFp8Block});
  }
  return matrices;
}

}  // namespace moed::internal
