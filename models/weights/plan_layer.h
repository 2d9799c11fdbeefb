#pragma once

#include <optional>
#include <string>

#include "moed/models/checkpoint.h"
#include "moed/models/config/block.h"
#include "moed/models/weights/layer_builder.h"

namespace moed::internal {

// Finds and checks the tensors of the block `name` under `layer`, such as "model.layers.3.". The
// result lacks its index and needs_choices, and holds only if the builder's status is OK.
CheckpointLayer PlanLayer(LayerBuilder& builder, const Block& block, const BlockRules& rules,
                          const std::optional<LayerPart>& part, LoadFormat quantize,
                          const std::string& layer, const std::string& name);

}  // namespace moed::internal
