// A block multiplies a tile: some rows of one expert's matrix by some of that expert's tokens. The
// tokens are on the short side of the tensor cores' 16 by 8, so a few of them waste little.
#pragma once

#include "moed/kernels/core/cuda/warp.cuh"
#include "moed/kernels/experts/weight_formats.cuh"

namespace moed::internal {

// kOutputs rows of weights by kInputRows rows of BF16 inputs, which are tokens or their planes.
// Shared memory holds kStages stages of kSteps steps, and a step is 32 values of every row.
template <class WeightFormat, int kTileOutputs, int kTileInputRows, int kWarpsDown,
          int kWarpsAcross, int kStageSteps, int kPipelineStages>
struct Tiling {
  using Format = WeightFormat;
  static constexpr int kOutputs = kTileOutputs;
  static constexpr int kInputRows = kTileInputRows;
  static constexpr int kSteps = kStageSteps;
  static constexpr int kStages = kPipelineStages;
  static constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarpSize;
  static constexpr int kWarpOutputs = kOutputs / kWarpsDown;
  static constexpr int kWarpInputRows = kInputRows / kWarpsAcross;

  static __device__ __forceinline__ int WarpOutput() { return Warp() % kWarpsDown * kWarpOutputs; }
  static __device__ __forceinline__ int WarpInputRow() {
    return Warp() / kWarpsDown * kWarpInputRows;
  }
};

struct Tile : RowGroup {
  int first_column = 0;  // of the stage's target
  int planes = 1;        // input rows for each of the group's rows
};

// A gated tile has the gate's rows in its first half, and up's rows for the same columns in its
// second.
template <int kOutputs>
__host__ __device__ __forceinline__ int TileColumns(const ProjectStage& stage) {
  return stage.gated() ? kOutputs / 2 : kOutputs;
}

__host__ __device__ __forceinline__ int PlanesOf(const ProjectStage& stage) {
  return stage.source.dtype == DType::kBF16 ? 1 : Operand::kPlanes;
}

// The matrix row behind row `index` of the tile's weights, or -1.
template <int kOutputs>
__device__ __forceinline__ int OutputAt(const ProjectStage& stage, const Tile& tile, int index) {
  const int half = stage.gated() && index >= kOutputs / 2 ? 1 : 0;
  const int column = tile.first_column + index - half * (kOutputs / 2);
  return column < stage.width() ? stage.OutputOf(column, half) : -1;
}

// Cuts each expert's rows into groups of `size`, and finds group number `wanted`. It has no rows if
// there are not that many. A whole warp must call this.
__device__ __forceinline__ RowGroup FindGroup(const ProjectStage& stage, int size, int wanted) {
  constexpr int kLaneExperts = 4;
  const int experts = stage.matrices.experts;
  for (int first = 0; first < experts; first += kLaneExperts * kWarpSize) {
    const int own_first = first + Lane() * kLaneExperts;
    int starts[kLaneExperts + 1];
#pragma unroll
    for (int i = 0; i <= kLaneExperts; ++i) starts[i] = stage.FirstRow(min(own_first + i, experts));
    int counts[kLaneExperts];
    int own = 0;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      counts[i] = CeilDiv<uint32_t>(starts[i + 1] - starts[i], size);
      own += counts[i];
    }
    int through = own;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, through, step);
      if (Lane() >= step) through += earlier;
    }
    unsigned reached = __ballot_sync(kAllLanes, through > wanted);
    if (reached == 0) {
      wanted -= FromLane(through, kWarpSize - 1);
      continue;
    }
    RowGroup group;
    int index = wanted - (through - own);
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      if (index >= 0 && index < counts[i]) {
        const int first_row = starts[i] + index * size;
        group = {own_first + i, first_row, min(size, starts[i + 1] - first_row)};
      }
      index -= counts[i];
    }
    const int lane = PopLane(reached);
    return {FromLane(group.expert, lane), FromLane(group.first_row, lane),
            FromLane(group.rows, lane)};
  }
  return {};
}

}  // namespace moed::internal
