// Decides which shard holds which experts, from how often each is chosen. It calls no server.
//
// Shards work at once, so a layer takes as long as its slowest shard. A shard's time is taken to be
// the choices that it runs, times an expert's bytes, over its speed. Copies of an expert share its
// choices equally.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/models/placement.h"

namespace moed::cli {

struct LayerLoad {
  int index = 0;
  uint64_t expert_bytes = 0;
  std::vector<int64_t> counts;  // for each expert; all zeros stand for an even load
  // Clients pick a copy by all of a token's ids, so with one choice they would always pick the
  // same.
  bool can_use_copies = true;
};

struct ShardRoom {
  uint64_t bytes = 0;  // for routed experts
  double speed = 1;    // relative to the other shards
};

// Room to spare is filled with copies of the busiest experts, unless that would be slower.
absl::StatusOr<std::vector<LayerPlacement>> PlanPlacement(std::span<const LayerLoad> loads,
                                                          std::span<const ShardRoom> rooms);

// Runs of consecutive experts, in proportion to what each shard holds in `like`.
std::vector<LayerPlacement> PlaceByIndex(std::span<const LayerPlacement> like);

struct Outlook {
  std::vector<double> shares;  // of all choices, for each shard
  double time = 0;             // of all layers, in no particular unit
};
Outlook OutlookOf(std::span<const LayerPlacement> layers, std::span<const LayerLoad> loads,
                  std::span<const ShardRoom> rooms);

}  // namespace moed::cli
