// The warps that choose the tiles and fill the ring. One thread asks the copy engine for the
// weights, and all of them gather the input rows and the scales. They run ahead into the next tile,
// so the reads never pause.
#pragma once

#include "moed/kernels/experts/hopper/pipeline.cuh"
#include "moed/kernels/experts/tile_loads.cuh"

namespace moed::internal::hopper {

// A block's first tile has the block's number. Later ones come from the stage's counter if it has
// one, and are otherwise dealt round.
template <class Shape>
class TileOrder {
 public:
  __device__ __forceinline__ explicit TileOrder(const Call& call)
      : call_(call), groups_(CountGroups(call.stage, call.group_rows)) {}

  __device__ __forceinline__ PairTile Current() const {
    if (number_ >= groups_ * call_.column_tiles) return {};
    const auto [group, column] = PlaceInBands(number_, groups_, call_.band_tiles);
    return {FindGroup(call_.stage, call_.group_rows, group), column * Shape::kPairs};
  }

  // Comes some time before Advance, which then need not wait for the counter.
  __device__ __forceinline__ void AskForNext() {
    if (call_.stage.tiles_taken != nullptr && threadIdx.x == 0) {
      // The compiler would share an atomicAdd among the lanes, which waits for its result.
      taken_ = atomicInc(call_.stage.tiles_taken, UINT32_MAX);
    }
  }

  __device__ __forceinline__ void Advance(Ring& ring) {
    if (call_.stage.tiles_taken == nullptr) {
      number_ += gridDim.x;
      return;
    }
    turn_ ^= 1;
    if (threadIdx.x == 0) ring.next_tile[turn_] = taken_ + gridDim.x;
    asm volatile("bar.sync 1, %0;" ::"n"(kLoaders) : "memory");
    number_ = ring.next_tile[turn_];
  }

 private:
  const Call& call_;
  int groups_;
  uint32_t number_ = blockIdx.x;
  uint32_t taken_ = 0;
  int turn_ = 0;
};

template <class Shape>
__device__ __forceinline__ void StartWeights(const Call& call, const PairTile& tile, int number,
                                             uint8_t* stages, Ring& ring, int slot) {
  if (number == 0) ring.tiles[slot] = tile;
  Barrier& full = ring.full[slot];
  full.ArriveAndExpect(Shape::kWeightBytes);
  uint8_t* to = stages + slot * call.stage_bytes;
  if constexpr (Shape::kTransposed) {
    const int first = OutputOfPair(call.stage, tile.first_pair, 0);
    const int apart = call.stage.matrices.halves == 2 ? call.stage.width() : kSlabPairs;
    for (int box = 0; box < 2; ++box) {
      StartBoxCopy(to + box * Shape::kSlabBytes / 2, call.slabs[0],
                   {2 * (first + box * apart), number * Shape::kInputs, 0, 0, tile.expert}, full);
    }
  } else {
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
      const int run = tile.first_pair / (8 * Shape::kSlabs);
      StartBoxCopy(to + slab * Shape::kSlabBytes, call.slabs[slab],
                   {number * Shape::kRowBytes, 0, 0, run, tile.expert}, full);
    }
  }
}

// A stage takes one of a row's scales.
template <class Shape>
class ScaleLoader {
 public:
  using Format = typename Shape::Format;

  __device__ __forceinline__ ScaleLoader(const ProjectStage& stage, const PairTile& tile) {
    if constexpr (Format::kScaled) {
      const int own = threadIdx.x / 16 * 8 + threadIdx.x % 8;
#pragma unroll
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        const int pair = tile.first_pair + own * Shape::kSlabs + slab;
        const int output =
            OutputOfPair(stage, min(pair, stage.matrices.outputs / 2 - 1), threadIdx.x / 8 % 2);
        rows_[slab] = Format::Scales(stage.matrices, tile.expert, output);
      }
    }
#pragma unroll
    for (int i = 0; i < kInputScales; ++i) {
      const int row = threadIdx.x + i * kLoaders;
      source_rows_[i] = row < tile.rows ? stage.SourceRow(tile.first_row + row) : -1;
    }
  }

  // The scales of FP8 inputs come with a tile's `last` stage.
  __device__ __forceinline__ void Start(const ProjectStage& stage, int number, bool last,
                                        uint8_t* to) const {
#pragma unroll
    for (int slab = 0; slab < (Format::kScaled ? Shape::kSlabs : 0); ++slab) {
      StartWordCopy(SharedAddress(to) + 4 * (slab * kLoaders + threadIdx.x),
                    reinterpret_cast<const uint8_t*>(rows_[slab] + number), 4);
    }
#pragma unroll
    for (int i = 0; i < kInputScales; ++i) {
      if (!last || source_rows_[i] < 0) break;
      const float* from = stage.source_scales + source_rows_[i];
      StartWordCopy(SharedAddress(to) + Shape::kWeightScaleBytes + 4 * (threadIdx.x + i * kLoaders),
                    reinterpret_cast<const uint8_t*>(from), 4);
    }
  }

 private:
  static constexpr int kInputScales = Shape::kFp8Inputs ? 2 : 0;

  const uint32_t* rows_[Shape::kSlabs] = {};
  int source_rows_[2];
};

// `started` stages already have their weights on the way.
template <class Shape>
__device__ __forceinline__ void LoadTile(const Call& call, const PairTile& tile, int started,
                                         uint8_t* stages, Ring& ring, Cursor& cursor,
                                         TileOrder<Shape>& order) {
  constexpr int kRowsAtOnce = kLoaders / 8;
  constexpr int kCopies = Shape::kMostInputRows / kRowsAtOnce;
  const ProjectStage& stage = call.stage;
  const int split = PlanesOf(stage) - 1;
  const int count = CeilDiv(stage.matrices.inputs, Shape::kInputs);
  const int first_row = threadIdx.x / 8;
  const int byte = threadIdx.x % 8 * kChunkBytes;
  const int own_rows = CeilDiv((tile.rows << split) - first_row, kRowsAtOnce);
  uint32_t rows[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    const int index = first_row + i * kRowsAtOnce;
    rows[i] = i < own_rows ? stage.SourceRow(tile.first_row + (index >> split)) : 0;
  }
  const uint8_t* plane = call.inputs + (first_row & split) * call.input_row_bytes;
  const uint32_t pitch = call.input_row_bytes << split;
  const ScaleLoader<Shape> scales(stage, tile);
#pragma unroll 1
  for (int number = 0; number < count; ++number, cursor.Advance(call.stages)) {
    if (number == max(count - 2, 0)) order.AskForNext();
    ring.empty[cursor.slot].Await(cursor.parity ^ 1);
    if (threadIdx.x == 0 && number >= started) {
      // Memory is 2% faster when a row's pieces are asked for two at a time. Other shapes cannot
      // spare the loader's time, or the stage that waits for a second one.
      const bool both = Shape::kAsStored && Shape::kBlocksPerSm == 2 && number + 1 < count;
      Cursor next = cursor;
      if (both) {
        next.Advance(call.stages);
        ring.empty[next.slot].Await(next.parity ^ 1);
        started = number + 2;
      }
      StartWeights<Shape>(call, tile, number, stages, ring, cursor.slot);
      if (both) StartWeights<Shape>(call, tile, number + 1, stages, ring, next.slot);
    }
    uint8_t* to = stages + cursor.slot * call.stage_bytes + Shape::kWeightBytes;
#pragma unroll
    for (int panel = 0; panel < Shape::kPanels; ++panel, to += call.panel_bytes) {
      const int at = (number * Shape::kPanels + panel) * kPanelRowBytes + byte;
      const bool inside = at < call.input_row_bytes;
      const uint8_t* from = plane + (inside ? at : 0);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (i >= own_rows) break;
        StartCopy(SharedAddress(to) + Swizzled<kPanelRowBytes>(first_row, byte) +
                      i * kRowsAtOnce * kPanelRowBytes,
                  from + uint64_t{rows[i]} * pitch, inside ? kChunkBytes : 0);
      }
    }
    scales.Start(stage, number, number == count - 1, to);
    ring.full[cursor.slot].ArriveAfterCopies();
  }
}

// The multiplying warps touch no global memory before their first stage comes, so only these wait
// for the previous kernel. A second projection fills the ring with weights while that one ends.
template <class Shape>
__device__ __forceinline__ void LoadTiles(const Call& call, uint8_t* stages, Ring& ring) {
  const bool early = call.stage.second;
  if (!early) AwaitPreviousKernel();
  TileOrder<Shape> order(call);
  PairTile tile = order.Current();
  int started = 0;
  if (early) {
    if (tile.rows > 0)
      started = min(CeilDiv(call.stage.matrices.inputs, Shape::kInputs), call.stages);
    for (int number = 0; threadIdx.x == 0 && number < started; ++number) {
      StartWeights<Shape>(call, tile, number, stages, ring, number);
    }
    __syncwarp();
    AwaitPreviousKernel();
  }
  Cursor cursor;
#pragma unroll 1
  for (; tile.rows > 0; tile = order.Current(), started = 0) {
    LoadTile<Shape>(call, tile, started, stages, ring, cursor, order);
    order.Advance(ring);
  }
  if (blockIdx.x == 0) call.stage.StoreLoneRow(threadIdx.x);
  ring.empty[cursor.slot].Await(cursor.parity ^ 1);
  if (threadIdx.x == 0) {
    ring.tiles[cursor.slot] = tile;
    ring.full[cursor.slot].Arrive();
  }
  ring.full[cursor.slot].Arrive();
  CommitCopies();
  AwaitCopies<0>();
}

}  // namespace moed::internal::hopper
