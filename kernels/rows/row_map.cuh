// What the kernels that follow a RowMap share. Their grid has a warp for each segment of each
// source row, followed by the warps that zero the padding and verify a caller's plan.
#pragma once

#include "moed/kernels/core/cuda/copy.cuh"
#include "moed/kernels/core/cuda/divisor.cuh"
#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/core/cuda/preset.cuh"
#include "moed/kernels/rows/row_map.h"
#include "moed/kernels/rows/used_slots.cuh"
#include "moed/kernels/rows/waves.cuh"

namespace moed::internal {

// How a kernel walks a source's slots.
enum class Fan : uint8_t {
  kOne,   // there is one, and every lane knows it
  kFew,   // at most kFewSlots, unrolled
  kMany,  // 32 at a time, skipping those without a row
};
constexpr int kFewSlots = 8;

// Up to 32 of a source's slots, one to a lane.
template <Fan kFan>
struct SlotBatch {
  // The weight is loaded first, so that it does not wait for the check of the row.
  __device__ __forceinline__ SlotBatch(const RowMap& map, int first, int count,
                                       bool weighed = false)
      : slot(kFan == Fan::kOne ? first : first + Lane()),
        present(kFan == Fan::kOne || Lane() < count),
        weight(weighed && present && map.weights ? map.weights[slot] : 1),
        row(present ? map.Row(slot) : -1) {}

  __device__ __forceinline__ unsigned LanesWithRows() const {
    return __ballot_sync(kAllLanes, row >= 0);
  }

  // What the lane of a slot holds.
  template <class T>
  static __device__ __forceinline__ T Of(int lane, T value) {
    return kFan == Fan::kOne ? value : FromLane(value, lane);
  }

  // Calls visit(lane, row) with the whole warp, for each slot that has a row.
  template <class Visit>
  __device__ __forceinline__ void ForEachRow(Visit visit) const {
    if constexpr (kFan == Fan::kMany) {
      for (unsigned lanes = LanesWithRows(); lanes != 0;) {
        const int lane = PopLane(lanes);
        visit(lane, Of(lane, row));
      }
    } else {
      constexpr int kSlots = kFan == Fan::kOne ? 1 : kFewSlots;
      int rows[kSlots];
#pragma unroll
      for (int lane = 0; lane < kSlots; ++lane) rows[lane] = Of(lane, row);
#pragma unroll
      for (int lane = 0; lane < kSlots; ++lane) {
        if (rows[lane] >= 0) visit(lane, rows[lane]);
      }
    }
  }

  __device__ __forceinline__ void StoreRowWeights(const RowMap& map) const {
    if (map.row_weights != nullptr && row >= 0 && (kFan != Fan::kOne || Lane() == 0)) {
      map.row_weights[row] = weight;
    }
  }

  int slot;
  bool present;
  float weight;
  int row;
};

// The batch that follows the `done` first of a source's `slots` slots. Advances `done`.
template <Fan kFan>
__device__ __forceinline__ SlotBatch<kFan> NextBatch(const RowMap& map, int first, int slots,
                                                     int& done, bool weighed = false) {
  LaneSlots next{Lane(), slots - done, kWarpSize};
  if (kFan == Fan::kMany && next.count > kWarpSize) {
    next = FindUsedSlots(map.slot_rows, first + done, next.count);
  }
  const SlotBatch<kFan> batch(map, first + done + next.offset - Lane(), next.count, weighed);
  done += next.covered;
  return batch;
}

// Fixes what the maps of common calls share.
MOED_HOST_DEVICE void FixCommonMap(RowMap& map, auto& fix) {
  fix(map.slot_rows.wide, false);
  fix(map.weigh_input, false);
  fix(map.run_counts.data, nullptr);
}

__device__ __forceinline__ bool HasAnyRow(const RowMap& map, int first, int count) {
  for (int done = 0; done < count; done += kWarpSize) {
    if (SlotBatch<Fan::kMany>(map, first + done, count - done).LanesWithRows() != 0) return true;
  }
  return false;
}

struct RowGrid {
  RowGrid(const RowMap& map, int64_t sources, int segments, int block_warps)
      : block_warps(block_warps),
        segments(segments),
        items(sources * segments),
        item_blocks(CeilDiv(sources * segments, block_warps)) {
    // Enough warps that a few rows of padding are spread over the GPU.
    constexpr int kSpreadWarps = 1024;
    rows_per_warp = std::clamp(map.rows / kSpreadWarps, 4, kWarpSize);
    int64_t warps = map.scales != nullptr && map.transposed ? 1 : 0;
    if (map.ZeroesPadding()) warps = std::max(warps, CeilDiv<int64_t>(map.rows, rows_per_warp));
    row_warps = warps;
    if (map.verify) warps += CeilDiv(int64_t{map.tokens} * map.slots_per_token, kWarpSize);
    padding_blocks = CeilDiv(warps, block_warps);
  }

  Grid grid(size_t shared_bytes = 0) const {
    return {int64_t{item_blocks} + padding_blocks, block_warps * kWarpSize, shared_bytes};
  }

  int block_warps;
  Divisor segments;
  uint32_t items;
  uint32_t item_blocks;
  int padding_blocks;
  int rows_per_warp;
  int row_warps;  // the warps after these verify slots
  Waves waves;
};

__device__ __forceinline__ void ZeroScales(const RowMap& map, int64_t row, int64_t pitch) {
#pragma unroll 1
  for (int word = Lane(); word < map.scale_words; word += kWarpSize) {
    map.scales[map.ScaleAt(row, word, pitch)] = 0;
  }
}

// The work of the blocks from grid.item_blocks on. A whole warp calls zero_more(row) for each row
// of padding, for an output that the map does not know.
template <class ZeroMore>
__device__ __forceinline__ void FinishRows(const RowMap& map, const RowGrid& grid, void* y,
                                           int row_bytes, ZeroMore zero_more) {
  AwaitPreviousKernel();
  const int64_t warp = (blockIdx.x - grid.item_blocks) * BlockWarps() + Warp();
  if (warp >= grid.row_warps) {
    const int64_t slot = (warp - grid.row_warps) * kWarpSize + Lane();
    if (map.verify && slot < map.tokens * map.slots_per_token) map.VerifySlot(slot);
    return;
  }
  const int written = map.WrittenRows();
  const int64_t pitch = map.ScalePitch();
  if (warp == 0 && map.scales != nullptr && map.transposed) {
    for (int64_t row = map.trimmed ? written : map.rows; row < pitch; ++row) {
      ZeroScales(map, row, pitch);
    }
  }

  const int64_t first = warp * grid.rows_per_warp;
  const int64_t row = first + Lane();
  const bool mine = map.ZeroesPadding() && Lane() < grid.rows_per_warp && row < map.rows;
  const bool padding = mine && map.IsPadding(row) && row < written;
  if (padding && map.row_weights != nullptr) map.row_weights[row] = 0;
  for (unsigned lanes = __ballot_sync(kAllLanes, padding); lanes != 0;) {
    const int64_t empty = first + PopLane(lanes);
    if (y != nullptr) ZeroRun(static_cast<uint8_t*>(y) + empty * row_bytes, row_bytes);
    if (map.scales != nullptr) ZeroScales(map, empty, pitch);
    zero_more(empty);
  }

  if (map.verify && mine) map.VerifyRow(row);
}

__device__ __forceinline__ void FinishRows(const RowMap& map, const RowGrid& grid, void* y,
                                           int row_bytes) {
  FinishRows(map, grid, y, row_bytes, [](int64_t /*row*/) {});
}

// Starts to fetch a source while the previous kernel runs. Later blocks start after it has ended.
__device__ __forceinline__ void PrefetchIfEarly(const RowMap& map, const void* address) {
  constexpr int kEarlyBlocks = 2048;
  if (!map.sparse && blockIdx.x < kEarlyBlocks) PrefetchToL2(address);
}

}  // namespace moed::internal
