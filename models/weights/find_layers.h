#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "moed/models/config/block.h"
#include "moed/models/weights/tensor_index.h"

namespace moed::internal {

// The layers of a checkpoint's language model.
struct FoundLayers {
  std::string stem;                   // such as "model.language_model.layers."
  std::map<int, std::string> blocks;  // for each MoE layer, which of Block::names it has
  std::set<int> dense;
};

// What the names of a block's tensors start with, under `layers.N.`. The names of forms start with
// "experts.", so a block that is nothing but its experts adds nothing.
inline std::string BlockOwner(const std::string& name) {
  return name == "experts" ? "" : name + ".";
}

// Goes by the tensors, since configs have a dozen ways to say which layers are dense. Layers from
// `count` on are for multi-token prediction.
absl::StatusOr<FoundLayers> FindLayers(const TensorIndex& index, const Block& block,
                                       std::optional<int> count);

}  // namespace moed::internal
