#pragma once

#include "moed/kernels/experts/project_stages.h"

namespace moed::internal {

// A projection of all tokens by one short float matrix, into F32. A GPU has a kernel of its own for
// a batch of up to Forward::kMaxInvariantTokens.
struct GateStage {
  ProjectStage project;
};
inline void RunOnCpu(const GateStage& stage, ThreadPool* threads) {
  RunOnCpu(stage.project, threads);
}
void RunOnCuda(const GateStage& stage, CudaQueue& queue);

// Looks each slot's id up in LayerWeights::expert_map. An id outside the map gets -1, and so does
// one that the map sends outside [0, places).
struct MapIdsStage {
  MOED_HOST_DEVICE void Map(int64_t slot) const {
    const int64_t id = ids[slot];
    const int32_t place = id >= 0 && id < map_size ? map[id] : -1;
    mapped[slot] = place >= 0 && place < places ? place : -1;
  }

  IndexArray ids;
  int64_t slots = 0;
  const int32_t* map = nullptr;
  int map_size = 0;
  int places = 0;
  int32_t* mapped = nullptr;
};
inline void RunOnCpu(const MapIdsStage& stage, ThreadPool* /*threads*/) {
  for (int64_t slot = 0; slot < stage.slots; ++slot) stage.Map(slot);
}
void RunOnCuda(const MapIdsStage& stage, CudaQueue& queue);

// For each token, the sum in slot order of the weights of its zero experts.
struct ZeroWeightsStage {
  MOED_HOST_DEVICE void Sum(int64_t token) const {
    float sum = 0;
    for (int64_t slot = token * slots_per_token; slot < (token + 1) * slots_per_token; ++slot) {
      if (ids[slot] >= first_id && ids[slot] < end_id) sum += weights[slot];
    }
    sums[token] = sum;
  }

  IndexArray ids;
  FloatArray weights;
  int tokens = 0;
  int slots_per_token = 0;
  int first_id = 0;
  int end_id = 0;
  float* sums = nullptr;
};
inline void RunOnCpu(const ZeroWeightsStage& stage, ThreadPool* /*threads*/) {
  for (int token = 0; token < stage.tokens; ++token) stage.Sum(token);
}
void RunOnCuda(const ZeroWeightsStage& stage, CudaQueue& queue);

}  // namespace moed::internal
