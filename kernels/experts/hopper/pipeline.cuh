// What a block's loading warps and multiplying warps agree on: the shape of a tile, and a ring of
// stages in shared memory.
//
// A tile has one or two slabs of 64 pairs of weight rows. With two slabs the
// pairs alternate between them, so that a thread stores neighbours.
#pragma once

#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/experts/hopper/tensor_map.cuh"
#include "moed/kernels/experts/pair_writer.cuh"

namespace moed::internal::hopper {

constexpr int kSlabPairs = 64;
constexpr int kLoaders = 128;
constexpr int kMultiplierWarps = 8;
constexpr int kPanelRowBytes = 128;  // of a swizzled row of inputs
constexpr int kMostStages = 12;
constexpr int kFewInputRows = 32;

// BF16 matrices [E, in, out]. A stage holds two boxes of 64 inputs by 64 outputs.
struct TransposedBf16Weights : UnscaledWeights<16, 1> {};

// FP8 weights that meet FP8 inputs. Each block's sums are scaled afterwards, in F32.
struct Fp8WeightsAndInputs : Fp8Weights {
  static constexpr float kSumScale = 1;
};

// A stage holds the slabs, then panels of input rows, then a scale for each weight row,
// then one for each input row. Each eight pairs are staged as their eight first rows and then their
// eight second rows.
template <class WeightFormat, int kInputRows, int kSlabCount = 1>
struct TileShape {
  using Format = WeightFormat;
  static constexpr int kLeastInputRows = kRowUnit;
  static constexpr int kMostInputRows = kInputRows;
  static constexpr int kSlabs = kSlabCount;
  static constexpr int kPairs = kSlabs * kSlabPairs;
  static constexpr bool kTransposed = std::is_same_v<Format, TransposedBf16Weights>;
  static constexpr bool kFp8Inputs = std::is_same_v<Format, Fp8WeightsAndInputs>;
  // The tensor cores read such weights from shared memory. Others are decoded into registers.
  static constexpr bool kAsStored = kFp8Inputs || std::is_same_v<Format, Bf16Weights>;

  static constexpr int kInputs = Format::kScaled ? 128 : 64;
  static constexpr int kSteps = kInputs / kStepInputs;
  static constexpr int kPanels = kInputs * (kFp8Inputs ? 1 : 2) / kPanelRowBytes;
  static constexpr int kRowBytes = kInputs * Format::kBits / 8;
  static constexpr int kSlabBytes = 2 * kSlabPairs * kRowBytes;
  static constexpr int kWeightBytes = kSlabs * kSlabBytes;
  static constexpr int kWeightScaleBytes = Format::kScaled ? 2 * kPairs * 4 : 0;
  static constexpr int kScaleBytes = RoundUp(kWeightScaleBytes + (kFp8Inputs ? 1024 : 0), 1024);

  // Few rows need few registers, and then a second block hides the first one's waits.
  static constexpr int kBlocksPerSm = kInputRows <= kFewInputRows ? 2 : 1;
  static constexpr int kRingOffset = (kBlocksPerSm == 2 ? 112 : 226) << 10;

  // Sizes that decode their weights are further apart, since each costs much code.
  static constexpr int SizeAfter(int rows) {
    return rows + (kAsStored || rows < 32 ? kRowUnit : 2 * kRowUnit);
  }
};

struct Call {
  CUtensorMap slabs[2];
  ProjectStage stage;
  // The input rows, with a row for each plane. In FP8 they are the stage's scratch.
  const uint8_t* inputs;
  int input_row_bytes;
  Divisor group_rows;
  Divisor band_tiles;  // in a full band
  int column_tiles;
  int panel_bytes;
  int stage_bytes;
  int stages;
};

// One without rows says that the block has no more.
struct PairTile : RowGroup {
  int first_pair = 0;
};

struct Ring {
  Barrier full[kMostStages];
  Barrier empty[kMostStages];
  PairTile tiles[kMostStages];  // each comes with its first stage
  uint32_t next_tile[2];
};

// Which of a slab's pairs a multiplying thread has.
__device__ __forceinline__ int OwnPair() { return (threadIdx.x - kLoaders) / 4; }

}  // namespace moed::internal::hopper
