// What the warps of a block agree on: the shape of a tile, a queue of tiles, and a ring of stages.
//
// A unit is 16 pairs of weight rows, and a tile has up to eight units in a row. A unit is staged as
// four quarters of eight rows: the first rows of its even pairs and of its odd ones, and then their
// second rows.
#pragma once

#include "moed/kernels/core/cuda/copy.cuh"
#include "moed/kernels/experts/hopper/tensor_map.cuh"
#include "moed/kernels/experts/nibbles/format.cuh"
#include "moed/kernels/experts/pair_writer.cuh"

namespace moed::internal::nibbles {

constexpr int kUnitRows = 32;
constexpr int kMostUnits = 8;
constexpr int kMostStages = 12;
constexpr int kQueuedTiles = 4;
constexpr int kMostStagedRows = 144;

// More warps that load inputs may follow these, and then come the multiplying ones.
enum WarpJob : uint8_t { kPlanner, kWeightLoader, kScaleLoader, kInputLoader };

// A wide shape multiplies with Hopper's own instructions, which are faster with many input rows.
// A narrow one waits for each result, and so has twice the warps to fill the gaps.
template <class WeightFormat, bool kIsWide>
struct TileShape {
  using Format = WeightFormat;
  static constexpr bool kWide = kIsWide;
  static constexpr int kOwnPairs = kWide ? 2 : 1;  // of a thread
  static constexpr int kUnitWarps = 2 / kOwnPairs;
  static constexpr int kMultipliers = kMostUnits * kUnitWarps;
  static constexpr int kInputLoaders = kWide ? 5 : 1;
  static constexpr int kLoaders = 2 + kInputLoaders;
  static constexpr int kFirstMultiplier = kInputLoader + kInputLoaders;
  static constexpr int kThreads = (kFirstMultiplier + kMultipliers) * kWarpSize;
  static constexpr int kLeastInputRows = kWide ? 32 : 8;
  // More would not fit into the registers.
  static constexpr int kMostInputRows = !kWide ? 48 : Format::kGeneral ? 128 : kMostStagedRows;
  static constexpr int kSpans = kWide ? 1 : 2;
  static constexpr int kInputs = kSpans * kSpanInputs;  // in a stage
  static constexpr int kRowBytes = kInputs / 2;
  static constexpr int kUnitBytes = kUnitRows * kRowBytes;

  static constexpr int SizeAfter(int rows) { return rows + (rows < 32 ? 8 : kRowUnit); }
};

// Scales or zero points. A sheet has a window on those of each weight row, with the aligned chunks
// around the ones that it needs.
struct Windows {
  __device__ __forceinline__ uint32_t LowBits(uint32_t row) const {
    return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(base)) + row * row_bytes;
  }
  // A byte of a staged row lies at this place in the sheet, xor the low bits of its address. The
  // same chunks of a quarter's rows then lie in different banks.
  __device__ __forceinline__ uint32_t Place(uint32_t row) const {
    return offset + row * bytes + row % 8 * bytes / (8 * kChunkBytes) * kChunkBytes;
  }

  const uint8_t* base = nullptr;
  uint32_t row_bytes = 0;
  uint32_t group_bytes = 0;  // for the runs that share a scale, or for one run
  int needed_bytes = 0;      // at most, by a sheet
  uint32_t bytes = 0;        // of a window, a power of two
  int chunk_shift = 0;       // its chunks as a power of two
  int offset = 0;            // in a sheet
};

// How many matrix rows apart the staged ones are.
struct RowSteps {
  // It may lie past the matrix, in the last unit.
  __device__ __forceinline__ uint32_t OutputAt(int unit, int quarter, int row) const {
    return (8 * unit + row) * within + quarter % 2 * to_second + quarter / 2 * to_third;
  }

  uint32_t within;  // a quarter
  uint32_t to_second;
  uint32_t to_third;
};

// A stage holds the units and the input rows. Where gate and up each have an order, there is a
// version of the input rows for each. A stage needs too few of a row's scales for memory to serve
// them well, so a sheet holds the scales and zero points of several. Two sheets follow the stages.
struct Call {
  __host__ __device__ int SheetOffset(uint32_t number) const {
    return stages * stage_bytes + number % 2 * sheet_bytes;
  }
  __host__ __device__ int RingOffset() const { return SheetOffset(1) + sheet_bytes; }

  CUtensorMap weights;
  ProjectStage stage;
  bool mapped = false;       // whether `weights` is set
  bool whole_lines = false;  // whether no two stages share a cache line of weights
  bool paired = false;       // with whole lines, whether two stages' are asked for together
  RowSteps steps;
  int tile_stages = 0;
  Divisor group_rows{1};
  Divisor group_runs{1};  // that share a scale
  int group_shift = 0;    // the same as a power of two, where it can be one
  int matrix_units = 0;
  int tile_units = 0;
  Divisor band_tiles{1};            // in a full band
  int wanting_stage = 0;            // of a tile, with which the next tile is asked for
  const uint8_t* inputs = nullptr;  // with a row for each plane
  int input_row_bytes = 0;
  int64_t version_bytes = 0;  // from the gate's input rows to up's, or 0
  int staged_rows = 0;        // of each version
  int inputs_offset = 0;
  Windows scales;
  Windows zero_points;
  int sheet_shift = 0;  // the stages that share a sheet, as a power of two
  int tile_sheets = 0;
  int sheet_bytes = 0;
  int stage_bytes = 0;
  int stages = 0;
};

// One without rows ends the queue.
struct UnitTile : RowGroup {
  int first_unit = 0;
  int units = 0;
};

// Every lane arrives for itself. Were one to arrive for its warp, the compiler would drop the
// __syncwarp before that as needless, and racecheck would report the other lanes' reads.
struct Ring {
  Barrier full[kMostStages];
  Barrier empty[kMostStages];
  Barrier planned[kQueuedTiles];
  Barrier taken[kQueuedTiles];
  Barrier wanted;
  UnitTile tiles[kQueuedTiles];
  // The row of `inputs` behind each staged one. The last is repeated up to a multiple of kRowUnit.
  alignas(16) uint32_t sources[kQueuedTiles][kMostStagedRows];
};

// Calls `work` with each tile and its sources.
template <class Work>
__device__ __forceinline__ void ForEachTile(Ring& ring, Work work) {
#pragma unroll 1
  for (Cursor cursor;; cursor.Advance(kQueuedTiles)) {
    ring.planned[cursor.slot].Await(cursor.parity);
    // The shuffles tell the compiler that a warp does not diverge on the tile.
    UnitTile tile = ring.tiles[cursor.slot];
    for (int* field : {&tile.expert, &tile.first_row, &tile.rows, &tile.first_unit, &tile.units}) {
      *field = FromLane(*field, 0);
    }
    if (tile.rows == 0) return;
    work(tile, ring.sources[cursor.slot]);
    ring.taken[cursor.slot].Arrive();
  }
}

// Where a chunk of a narrow shape's input row is staged. The chunks of a step lie side by side.
__device__ __forceinline__ uint32_t InputPlace(uint32_t row, int span, int step, int run) {
  return row * 4 * kSpanInputs + (4 * (kRunSteps * span + (step ^ row % 2)) + run) * kChunkBytes;
}

}  // namespace moed::internal::nibbles
