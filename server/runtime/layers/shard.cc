#include "moed/server/runtime/layers/shard.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/models/errors.h"
#include "moed/models/placement.h"
#include "moed/models/weights/fingerprint.h"

namespace moed::server {
namespace {

// Consecutive experts, of which the first E % N shards hold one more, as Plan's ranks do.
std::vector<int> EvenShare(int num_experts, const Shard& shard) {
  const int fewer = num_experts / shard.count;
  const int larger = num_experts % shard.count;
  std::vector<int> experts(fewer + (shard.index < larger ? 1 : 0));
  std::iota(experts.begin(), experts.end(), shard.index * fewer + std::min(shard.index, larger));
  return experts;
}

}  // namespace

absl::Status KeepShard(const Checkpoint& checkpoint, const std::string& fingerprint,
                       const Shard& shard, std::vector<CheckpointLayer>& layers) {
  const std::string blamed = "--placement: " + shard.placement;
  std::optional<ExpertPlacement> placement;
  if (!shard.placement.empty()) {
    MOED_ASSIGN_OR_RETURN(placement,
                          internal::Within("--placement", ExpertPlacement::Read(shard.placement)));
    MOED_RETURN_IF_ERROR(
        internal::Within(blamed, placement->CheckMadeFor(fingerprint, shard.count)));
  }
  if (!placement && shard.count == 1) return absl::OkStatus();
  for (CheckpointLayer& layer : layers) {
    MOED_ASSIGN_OR_RETURN(
        std::vector<int> experts,
        placement ? internal::Within(
                        blamed, placement->ExpertsOf(layer.index, layer.num_experts, shard.index))
                  : EvenShare(layer.num_experts, shard));
    const LayerPart part{std::move(experts), /*adds_shared=*/shard.index == 0};
    MOED_ASSIGN_OR_RETURN(layer, checkpoint.Layer(layer.index, part));
  }
  return absl::OkStatus();
}

std::string HoldingOf(std::span<const CheckpointLayer> layers) {
  std::string text;
  for (const CheckpointLayer& layer : layers) {
    absl::StrAppend(&text, layer.index, layer.part.adds_shared ? "+" : ":",
                    absl::StrJoin(layer.part.experts, ","), ";");
  }
  return internal::StableHash(text);
}

}  // namespace moed::server
