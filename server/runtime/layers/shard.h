// Which part of each layer a server holds.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/models/checkpoint.h"

namespace moed::server {

struct Shard {
  static constexpr int kMost = 4096;

  int index = 0;
  int count = 1;
  std::string placement;  // the file that gives each shard's experts; empty for an even split
};

// Replaces each whole layer with the part that the shard holds.
absl::Status KeepShard(const Checkpoint& checkpoint, const std::string& fingerprint,
                       const Shard& shard, std::vector<CheckpointLayer>& layers);

// A hash of what the layers hold, which is the same in every process.
std::string HoldingOf(std::span<const CheckpointLayer> layers);

}  // namespace moed::server
