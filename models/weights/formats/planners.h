// A function for each way of storing weights, each in a file of its own. Where the builder has an
// error afterwards, the result means nothing.
#pragma once

#include "moed/kernels/experts/expert_weights.h"
#include "moed/models/weights/stacks.h"

namespace moed::internal {

inline constexpr Naming kPacked = {"_packed"};
inline constexpr Naming kQweight = {"_qweight", ".qweight"};

// `weight_scale`, or what a stack has in its place.
Naming ScaleNaming(const LayerBuilder& builder, const MatrixSource& source);

// Rejects weights whose rows do not fill blocks of `block`.
bool CheckPackedRows(LayerBuilder& builder, const MatrixSource& source, Naming values,
                     const char* format, int block);

// Of one part, as the kernels take them: each half starts a block.
std::vector<int64_t> Fp8ScalesShape(const MatrixSource& source);

ExpertMatrices PlanFp8(LayerBuilder& builder, const MatrixSource& source);
// gpt-oss's `_blocks` and `_scales`.
ExpertMatrices PlanMxfp4Blocks(LayerBuilder& builder, const MatrixSource& source);
// These two take the name of a matrix of bytes.
ExpertMatrices PlanMxfp4(LayerBuilder& builder, const MatrixSource& source, Naming values);
ExpertMatrices PlanNvfp4(LayerBuilder& builder, const MatrixSource& source, Naming values);
ExpertMatrices PlanCompressedInt4(LayerBuilder& builder, const MatrixSource& source);
ExpertMatrices PlanGptq(LayerBuilder& builder, const MatrixSource& source);
ExpertMatrices PlanAwq(LayerBuilder& builder, const MatrixSource& source);

// These two quantize the located matrices of floats while they load.
ExpertMatrices PlanRoundedToFp8(LayerBuilder& builder, const MatrixSource& source,
                                const std::vector<StoredMatrix>& floats);
ExpertMatrices PlanRoundedToInt4(LayerBuilder& builder, const MatrixSource& source,
                                 const std::vector<StoredMatrix>& floats);

// Fails for a NaN or an infinity, which would spoil the other weights that share its scale.
absl::StatusOr<std::vector<float>> FiniteWeights(const Piece& piece);

}  // namespace moed::internal
