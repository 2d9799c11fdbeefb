// AWQ's GEMM version, whose words each hold eight outputs of one input, the even ones first.
#include "absl/strings/str_cat.h"
#include "moed/models/weights/formats/int4_parts.h"

namespace moed::internal {
namespace {

constexpr NibblePlaces kAwqPlaces = {0, 4, 1, 5, 2, 6, 3, 7};

// Each row of the piece has the words of eight outputs, and becomes their eight rows.
absl::Status PackAlongInputs(const Piece& piece) {
  const int64_t row_words = piece.matrix.columns / kWordNibbles;
  std::vector<uint32_t> words(piece.values());
  for (int64_t row = 0; row < piece.rows * kWordNibbles; ++row) {
    const uint32_t* inputs = piece.as<uint32_t>() + row / kWordNibbles * piece.matrix.columns;
    const int place = kAwqPlaces[row % kWordNibbles];
    for (int64_t word = 0; word < row_words; ++word, inputs += kWordNibbles) {
      uint32_t packed = 0;
      for (int i = 0; i < kWordNibbles; ++i) packed |= NibbleOf(inputs[i], place) << (4 * i);
      words[row * row_words + word] = packed;
    }
  }
  return piece.WriteRows(words);
}

}  // namespace

ExpertMatrices PlanAwq(LayerBuilder& builder, const MatrixSource& source) {
  if (source.out % kWordNibbles != 0) {
    builder.Reject(kQweight.Of(source),
                   absl::StrCat("is AWQ, but its ", source.out, " outputs do not fill words of 8"));
  }
  Int4Parts parts(builder, source,
                  {.values = kQweight,
                   .packs_outputs = true,
                   .scales = {"_scales", ".scales"},
                   .groups_first = true,
                   .group_size = builder.quantization().group_size});
  if (!builder.status().ok()) return {};
  const Component values = {
      kQweight, {"I32"}, {source.in, source.out / kWordNibbles}, /*transposed=*/true};
  return {.values = Gather(builder, source, values, DType::kI32,
                           {source.out, source.in / kWordNibbles}, PackAlongInputs),
          .scales = parts.PlanScales(),
          .zero_points = parts.PlanZeroPoints({"_qzeros", ".qzeros"}, kAwqPlaces)};
}

}  // namespace moed::internal
