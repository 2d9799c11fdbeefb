// What a block's loading warps and multiplying warps agree on: the order of the tiles, and a ring
// of stages in shared memory.
//
// A tile has 64 pairs of weight rows. A pair is the g and u of one column, or else two neighbouring
// columns, and one thread ends up with both of its sums.
#pragma once

#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/experts/hopper/instructions.cuh"
#include "moed/kernels/experts/tile.cuh"

namespace moed::internal::hopper {

constexpr int kTilePairs = 64;
constexpr int kLoaders = 128;
constexpr int kMultiplierWarps = 8;
constexpr int kPanelInputs = 64;  // a swizzled row of BF16 inputs
constexpr int kMostStages = 12;

// BF16 matrices [E, in, out]. A stage holds two boxes of 64 inputs by 64 outputs.
struct TransposedBf16Weights : UnscaledWeights<16, 1> {};

template <class Format>
constexpr bool kTransposed = std::is_same_v<Format, TransposedBf16Weights>;

// A stage holds weights, then panels of input rows, then two words of scales for each weight row.
// Each eight pairs are staged as their eight first rows and then their eight second rows.
template <class Format>
struct StageLayout {
  static constexpr int kInputs = Format::kScaled ? 128 : 64;
  static constexpr int kSteps = kInputs / kStepInputs;
  static constexpr int kPanels = kInputs / kPanelInputs;
  static constexpr int kRowBytes = kInputs * Format::kBits / 8;
  static constexpr int kWeightBytes = 2 * kTilePairs * kRowBytes;
  static constexpr int kScaleBytes = Format::kScaled ? 2 * kTilePairs * 8 : 0;
  static constexpr int kMostInputRows = 256 / kPanels;
};

struct Call {
  CUtensorMap weights;
  ProjectStage stage;
  Divisor group_rows;
  Divisor band_tiles;  // in a full band
  int column_tiles;
  int panel_bytes;
  int stage_bytes;
  int stages;
};

struct Barriers {
  Barrier full[kMostStages];
  Barrier empty[kMostStages];
};

// A place in the ring.
struct Cursor {
  __device__ __forceinline__ void Advance(int stages) {
    if (++slot < stages) return;
    slot = 0;
    parity ^= 1;
  }

  int slot = 0;
  uint32_t parity = 0;
};

struct PairTile : RowGroup {
  int first_pair;
};

// Calls `work` for each of this block's tiles. A whole warp must call this.
template <class Work>
__device__ __forceinline__ void ForEachTile(const Call& call, Work work) {
  const int groups = INT32_MAX - FindGroup(call.stage, call.group_rows, INT32_MAX).first_row;
  const uint32_t tiles = groups * call.column_tiles;
#pragma unroll 1
  for (uint32_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const uint32_t band = call.band_tiles.Quotient(tile);
    const uint32_t within = tile - band * call.band_tiles.value();
    const uint32_t band_groups = min(kBandGroups, groups - static_cast<int>(band) * kBandGroups);
    const int group = band * kBandGroups + within % band_groups;
    work(PairTile{FindGroup(call.stage, call.group_rows, group),
                  static_cast<int>(within / band_groups) * kTilePairs});
  }
}

// Which of the tile's pairs a multiplying thread has.
__device__ __forceinline__ int OwnPair() { return (threadIdx.x - kLoaders) / 4; }

// The matrix row that is the first (0) or the second (1) of a pair.
__device__ __forceinline__ int OutputOfPair(const ProjectStage& stage, int pair, int half) {
  return stage.matrices.halves == 2 ? half * stage.width() + pair : 2 * pair + half;
}

}  // namespace moed::internal::hopper
