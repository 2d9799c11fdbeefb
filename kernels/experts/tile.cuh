// A block multiplies a tile: some rows of one expert's matrix by some of that expert's tokens. The
// tokens are on the short side of the tensor cores' 16 by 8, so a few of them waste little.
#pragma once

#include <algorithm>

#include "moed/kernels/core/cuda/divisor.cuh"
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

// Cuts each expert's rows into groups of `group_rows`, and finds group number `wanted`. If there
// are not that many, it has no rows, and `first_row` says how far `wanted` is past their number. A
// whole warp must call this.
__device__ __forceinline__ RowGroup FindGroup(const ProjectStage& stage, const Divisor& group_rows,
                                              int wanted) {
  const int size = group_rows.value();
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
      counts[i] = group_rows.Quotient(starts[i + 1] - starts[i] + group_rows.value() - 1);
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
  return {.first_row = wanted};
}

// The most groups of `size` that a stage can have.
inline int64_t MostGroups(const ProjectStage& stage, int64_t size) {
  return (stage.rows + std::min(stage.matrices.experts, stage.rows) * (size - 1)) / size;
}

// Tiles are taken in bands of this many groups: each group through the same columns, and then on to
// the next columns. So the tiles that run together share weights and tokens in the L2 cache.
constexpr int kBandGroups = 8;

}  // namespace moed::internal
