// Quantizes floats to INT4 while they load, in groups of 32 with a BF16 scale and no zero point.
#include <algorithm>
#include <bit>
#include <cmath>

#include "moed/kernels/core/status_macros.h"
#include "moed/models/weights/formats/int4_parts.h"

namespace moed::internal {
namespace {

constexpr int kGroup = kLeastInt4Group;
// Groups are worked on side by side, so that the compiler can use vectors and every machine still
// adds in one order. GCC unrolls the loops over fewer, and then leaves them scalar.
constexpr int kSideBySide = 32;
using Across = std::array<float, kSideBySide>;
using Groups = std::array<Across, kGroup>;

float NearestLevel(float value) {
  constexpr float kRounder = 0x1.8p23F;
  const float low = value > -8 ? value : -8;
  return (low < 7 ? low : 7) + kRounder - kRounder;
}

// Each group's value of the largest magnitude, with its sign.
Across Extremes(const Groups& groups) {
  Across extremes;
  extremes.fill(0x1p-100F);  // which keeps a scale from being zero
  for (const Across& values : groups) {
    for (int i = 0; i < kSideBySide; ++i) {
      extremes[i] = std::abs(values[i]) > std::abs(extremes[i]) ? values[i] : extremes[i];
    }
  }
  return extremes;
}

// The levels go from -8 to 7, so a scale's sign puts the extreme on the longer side. Of a few
// places for it there, the one with the least squared error wins, with the scale that fits its
// levels best.
Across BestScales(const Groups& groups) {
  const Across extremes = Extremes(groups);
  Groups shares;
  for (int at = 0; at < kGroup; ++at) {
    for (int i = 0; i < kSideBySide; ++i) shares[at][i] = groups[at][i] / extremes[i];
  }
  Across best = extremes;
  Across most_explained = {};
  for (const float place : {-7.0F, -7.5F, -8.0F, -8.5F, -9.0F}) {
    Across products = {};
    Across squares = {};
    for (const Across& values : shares) {
      for (int i = 0; i < kSideBySide; ++i) {
        const float level = NearestLevel(values[i] * place);
        products[i] += level * values[i];
        squares[i] += level * level;
      }
    }
    for (int i = 0; i < kSideBySide; ++i) {
      const float fit = products[i] / std::max(squares[i], 1.0F);
      if (fit * products[i] <= most_explained[i]) continue;
      most_explained[i] = fit * products[i];
      best[i] = fit * extremes[i];
    }
  }
  return best;
}

absl::Status RoundToInt4(const Piece& piece, size_t scales_start) {
  MOED_ASSIGN_OR_RETURN(const std::vector<float> weights, FiniteWeights(piece));
  std::vector<uint32_t> words(weights.size() / kWordNibbles);
  std::vector<uint16_t> scales(weights.size() / kGroup);
  for (size_t first = 0; first < scales.size(); first += kSideBySide) {
    const size_t count = std::min<size_t>(kSideBySide, scales.size() - first);
    Groups groups = {};
    for (size_t i = 0; i < count * kGroup; ++i) {
      groups[i % kGroup][i / kGroup] = weights[first * kGroup + i];
    }
    Across best = BestScales(groups);
    for (float& scale : best) {
      scale = std::bit_cast<float>((std::bit_cast<uint32_t>(scale) + 0x8000) & 0xFFFF0000);
    }
    std::array<std::array<uint32_t, kSideBySide>, kGroup / kWordNibbles> packed = {};
    for (int at = 0; at < kGroup; ++at) {
      for (int i = 0; i < kSideBySide; ++i) {
        const auto code = static_cast<int32_t>(NearestLevel(groups[at][i] / best[i])) + 8U;
        packed[at / kWordNibbles][i] |= code << (at % kWordNibbles * 4);
      }
    }
    for (size_t i = 0; i < count; ++i) {
      scales[first + i] = std::bit_cast<uint32_t>(best[i]) >> 16;
      for (size_t word = 0; word < packed.size(); ++word) {
        words[(first + i) * packed.size() + word] = packed[word][i];
      }
    }
  }
  MOED_RETURN_IF_ERROR(piece.WriteRows(words));
  return piece.WriteRows(scales, scales_start);
}

}  // namespace

ExpertMatrices PlanRoundedToInt4(LayerBuilder& builder, const MatrixSource& source,
                                 const std::vector<StoredMatrix>& floats) {
  if (!CheckPackedRows(builder, source, {}, "to become INT4", kGroup)) return {};
  const ExpertMatrices matrices = {
      AllocateStack(builder, source, DType::kI32, {source.out, source.in / kWordNibbles}),
      AllocateStack(builder, source, DType::kBF16, {source.out, source.in / kGroup})};
  const int64_t value_bytes = source.out * source.in / 2;
  const int64_t scale_bytes = source.out * source.in / kGroup * 2;
  for (size_t i = 0; i < floats.size(); ++i) {
    const size_t scales_start = OffsetOf(matrices.scales) + i * scale_bytes;
    builder.Add({floats[i], OffsetOf(matrices.values) + i * value_bytes, value_bytes + scale_bytes,
                 [scales_start](const Piece& piece) { return RoundToInt4(piece, scales_start); }});
  }
  return matrices;
}

}  // namespace moed::internal
