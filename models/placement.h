// The file that says which experts each shard holds. `moectl place` writes it, and
// `moed --placement` reads it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace moed {

struct LayerPlacement {
  bool operator==(const LayerPlacement&) const = default;

  int index = 0;  // as the checkpoint numbers it
  int num_experts = 0;
  // For each shard, its experts in ascending order. Each expert is on one shard at least.
  std::vector<std::vector<int>> shards;
};

struct ExpertPlacement {
  // Users keep these files, so a later release must go on reading every earlier version.
  static constexpr int kFormatVersion = 1;

  // Refuses a file that leaves an expert out. Read's errors start with the path.
  static absl::StatusOr<ExpertPlacement> Read(const std::string& path);
  static absl::StatusOr<ExpertPlacement> Parse(std::string_view text);
  // With a line for each shard of each layer, so that people can read and compare the files.
  std::string ToJson() const;

  // Refuses a placement that was made for another checkpoint, or for another number of shards.
  absl::Status CheckMadeFor(std::string_view model_fingerprint, int shards) const;
  // Ascending. It is an error if the placement lacks the layer, or gives it another size.
  absl::StatusOr<std::vector<int>> ExpertsOf(int layer, int num_experts, int shard) const;

  bool operator==(const ExpertPlacement&) const = default;

  std::string fingerprint;             // of the checkpoint
  std::vector<LayerPlacement> layers;  // ascending, and all with the same number of shards
};

}  // namespace moed
