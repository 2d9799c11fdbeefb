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
    if constexpr (kWarpsAcross == 1) return 0;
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
  return stage.source.planes_per_row();
}

// The matrix row behind row `index` of the tile's weights. Past the last column it repeats that
// one.
template <int kOutputs>
__device__ __forceinline__ int OutputAt(const ProjectStage& stage, const Tile& tile, int index) {
  const int half = stage.gated() && index >= kOutputs / 2 ? 1 : 0;
  const int column = tile.first_column + index - half * (kOutputs / 2);
  return stage.OutputOf(min(column, stage.width() - 1), half);
}

// Tensor cores take input rows in multiples of this.
constexpr int kRowUnit = 16;

// Part `index` of `parts` that differ by at most `unit` rows. A full group and a nearly empty one
// would take longer than two halves, since the small one still reads all the weights.
__device__ __forceinline__ RowGroup EvenPart(const RowGroup& whole, int index, uint32_t parts,
                                             uint32_t unit) {
  const uint32_t units = (whole.rows + unit - 1) / unit;
  const int least = units / parts;
  const int larger = units % parts;
  const int first = (index * least + min(index, larger)) * unit;
  const int rows = (least + (index < larger ? 1 : 0)) * unit;
  return {whole.expert, whole.first_row + first, min(rows, whole.rows - first)};
}

__device__ __forceinline__ RowGroup FindLoneGroup(const ProjectStage& stage, int wanted) {
  const int expert = Lane() < stage.rows ? stage.LoneExpert(Lane()) : -1;
  const unsigned used = __ballot_sync(kAllLanes, expert >= 0);
  if (wanted >= __popc(used)) return {.first_row = wanted - __popc(used)};
  const int slot = 31 - __clz(__ballot_sync(kAllLanes, __popc(used & LowerLanes()) == wanted));
  return {FromLane(expert, slot), slot, 1};
}

// Cuts each expert's rows into groups of at most `group_rows`, and finds group number `wanted`. If
// there are not that many, it has no rows, and `first_row` says how far `wanted` is past their
// number. A whole warp must call this.
__device__ __forceinline__ RowGroup FindGroup(const ProjectStage& stage, const Divisor& group_rows,
                                              int wanted) {
  if (stage.lone.ids) return FindLoneGroup(stage, wanted);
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
    const int through = RunningSum(own);
    unsigned reached = __ballot_sync(kAllLanes, through > wanted);
    if (reached == 0) {
      wanted -= FromLane(through, kWarpSize - 1);
      continue;
    }
    RowGroup whole;
    int index = wanted - (through - own);
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      if (index < 0 || whole.rows > 0) continue;
      if (index < counts[i]) {
        whole = {own_first + i, starts[i], starts[i + 1] - starts[i]};
      } else {
        index -= counts[i];
      }
    }
    const int lane = PopLane(reached);
    whole = {FromLane(whole.expert, lane), FromLane(whole.first_row, lane),
             FromLane(whole.rows, lane)};
    if (whole.rows <= size) return whole;
    return EvenPart(whole, FromLane(index, lane), group_rows.Quotient(whole.rows + size - 1),
                    kRowUnit / PlanesOf(stage));
  }
  return {.first_row = wanted};
}

__device__ __forceinline__ int CountGroups(const ProjectStage& stage, const Divisor& group_rows) {
  return INT32_MAX - FindGroup(stage, group_rows, INT32_MAX).first_row;
}

inline int64_t MeanInputRows(const ProjectStage& stage) {
  return int64_t{stage.rows} * PlanesOf(stage) / std::min(stage.matrices.experts, stage.rows);
}

// The most groups of `size` that a stage can have.
inline int64_t MostGroups(const ProjectStage& stage, int64_t size) {
  if (stage.lone.ids) return stage.rows;
  return (stage.rows + std::min(stage.matrices.experts, stage.rows) * (size - 1)) / size;
}

// Tiles are taken in bands of this many groups: each group through the same columns, and then on to
// the next columns. So the tiles that run together share weights and tokens in the L2 cache.
constexpr int kBandGroups = 8;

struct TilePlace {
  int group;
  int column;
};

// For a tile that exists. `band_tiles` are those in a full band.
__device__ __forceinline__ TilePlace PlaceInBands(uint32_t tile, uint32_t groups,
                                                  const Divisor& band_tiles) {
  const uint32_t band = band_tiles.Quotient(tile);
  const uint32_t within = tile - band * band_tiles.value();
  const uint32_t band_groups = min(kBandGroups, groups - band * kBandGroups);
  const uint32_t column = band_groups == kBandGroups ? within / kBandGroups : within / band_groups;
  return {static_cast<int>(band * kBandGroups + within - column * band_groups),
          static_cast<int>(column)};
}

// Calls `work` with the least of a shape's sizes that covers `input_rows`.
template <class Shape, int kRows = Shape::kLeastInputRows, class Work>
__device__ __forceinline__ void WithCoveringSize(int input_rows, Work work) {
  if constexpr (kRows < Shape::kMostInputRows) {
    if (input_rows > kRows)
      return WithCoveringSize<Shape, Shape::SizeAfter(kRows)>(input_rows, work);
  }
  work(std::integral_constant<int, kRows>());
}

}  // namespace moed::internal
