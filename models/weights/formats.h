// From the ways that checkpoints store a matrix to the formats of ExpertMatrices.
#pragma once

#include <string>

#include "moed/kernels/experts/expert_weights.h"
#include "moed/models/weights/stacks.h"

namespace moed::internal {

// Whether the checkpoint has these weights, in any format.
bool HasWeights(const LayerBuilder& builder, const std::string& name);

// The format follows from the tensors that are there, and not from the config's lists of modules.
ExpertMatrices PlanMatrices(LayerBuilder& builder, const MatrixSource& source,
                            LoadFormat quantize = LoadFormat::kAsStored);

// As CheckpointLayer::format.
std::string FormatName(const ExpertMatrices& matrices);

}  // namespace moed::internal
