// What the kernels that quantize share: how a pass over the rows is cut into items, one to a warp.
// An item is 512 columns of one source.
//
// A source is a token. Where no two of its rows are alike it may be a slot instead: always when
// rows are weighed, and for per-expert scales in a batch too small to fill the GPU.
#pragma once

#include "moed/kernels/quantize/block_formats.h"
#include "moed/kernels/quantize/load.cuh"
#include "moed/kernels/rows/counted_rows.cuh"
#include "moed/kernels/rows/row_map.cuh"

namespace moed::internal {

enum class GroupScope : uint8_t {
  kGiven,      // no scale is computed
  kLanes,      // a group is a few lanes
  kBlock,      // a group is the block's row
  kMeasuring,  // this pass only fills stage.magnitudes
  kMeasured,
};

struct Pass {
  QuantizeStage stage;
  GroupScope scope;
  bool staged;  // rows are not aligned, and go through shared memory
  int slots;    // of a source
  Divisor sources_per_token;
};

// Fixes what common calls share. `mapped` is for Permute and Dispatch, and the rest for Quantize.
MOED_HOST_DEVICE void FixCommonPass(Pass& pass, auto& fix, bool mapped, bool staged = false) {
  QuantizeStage& stage = pass.stage;
  fix(pass.staged, staged);
  fix(stage.y, Present());
  fix(stage.options.hadamard_in_f32, false);
  FixCommonMap(stage.map, fix);
  if (mapped) return fix(stage.map.slot_rows.data, Present());
  fix(stage.map.slot_rows.data, nullptr);
  fix(stage.map.row_tokens.data, nullptr);
  fix(stage.map.num_rows.data, nullptr);
  fix(stage.map.row_weights, nullptr);
  fix(stage.map.sparse, false);
  fix(stage.map.verify, false);
}

MOED_HOST_DEVICE int RowBytes(const QuantizeStage& stage) {
  return stage.width / ValuesPerByte(stage.options.format);
}

// A pass with its grid.
struct PassLaunch {
  // Without `block_warps` it chooses them. A warp takes `items_per_warp` neighbours in a row.
  // An item may be `item_rows` sources, of fewer columns.
  PassLaunch(const QuantizeStage& stage, GroupScope scope, int block_warps = 0,
             int items_per_warp = 1, int item_rows = 1)
      : segments(CeilDiv(stage.width, items_per_warp * kWarpValues / item_rows)),
        slots(int64_t{stage.map.tokens} * stage.map.slots_per_token),
        per_slot(stage.map.weigh_input || (stage.options.scaling == Scaling::kPerExpert &&
                                           slots * segments <= kFillingWarps)),
        pass{.stage = stage,
             .scope = scope,
             .staged = !AlignedTo16(stage.width, stage.x, stage.y),
             .slots = per_slot ? 1 : stage.map.slots_per_token,
             .sources_per_token = Divisor(per_slot ? stage.map.slots_per_token : 1)},
        grid(stage.map, CeilDiv(slots / pass.slots, item_rows), segments,
             block_warps != 0 ? block_warps : WarpsPerBlock()) {
    const RowMap& map = stage.map;
    pass.stage.map.sparse = map.sparse || (per_slot && map.rows < slots);
    if (scope == GroupScope::kMeasuring) grid.padding_blocks = 0;
    if (per_slot || pass.staged || stage.options.activation != Activation::kNone) return;
    grid.waves = Waves(map, stage.x, int64_t{stage.width} * SizeOf(stage.dtype), segments);
    // Rows that are each encoded anew need many warps to share the arithmetic.
    if (scope == GroupScope::kLanes && stage.options.scaling != Scaling::kPerExpert) {
      blocks_per_sm = ScatterBlocksPerSm(map, RowBytes(stage));
    }
  }

  int WarpsPerBlock() const {
    if (pass.scope == GroupScope::kBlock) return segments;
    return pass.slots == 1 && slots * segments > kFillingWarps ? 8 : 4;  // measured on the H100
  }

  Grid Shape() const {
    const int staged_bytes = grid.block_warps * kWarpValues * SizeOf(pass.stage.dtype);
    Grid shape = grid.grid(pass.staged ? staged_bytes : 0);
    shape.blocks_per_sm = blocks_per_sm;
    shape.followed = pass.scope == GroupScope::kMeasuring;
    return shape;
  }

  static constexpr int kFillingWarps = 4096;
  int segments;
  int64_t slots;
  bool per_slot;
  Pass pass;
  RowGrid grid;
  int blocks_per_sm = 0;
};

// Which part of the work a warp has.
struct Item {
  __device__ __forceinline__ Item(const Pass& pass, uint32_t source, uint32_t segment,
                                  int columns = kWarpValues)
      : source(source),
        segment(segment),
        token(pass.sources_per_token.Quotient(source)),
        first(segment * columns),
        column(first + Lane() * kLaneValues) {}

  template <class T>
  __device__ __forceinline__ const T* Run(const QuantizeStage& stage) const {
    const uint32_t columns = stage.width * (IsGated(stage.options.activation) ? 2 : 1);
    const int64_t column = stage.options.interleaved ? int64_t{2} * first : first;
    return static_cast<const T*>(stage.x) + (int64_t{token} * columns + column);
  }

  // The source's slots that follow the `done` first.
  template <Fan kFan>
  __device__ __forceinline__ SlotBatch<kFan> Slots(const Pass& pass, int done) const {
    const RowMap& map = pass.stage.map;
    return SlotBatch<kFan>(map, source * pass.slots + done, pass.slots - done,
                           segment == 0 && map.row_weights != nullptr);
  }

  uint32_t source;
  uint32_t segment;
  uint32_t token;
  int first;   // the warp's first column
  int column;  // the lane's
};

__device__ __forceinline__ Read ReadFor(Fan fan) {
  return fan == Fan::kOne ? Read::kPlain : Read::kOnce;
}

// The warp's shared memory, or null where rows are aligned.
template <class T>
__device__ __forceinline__ T* StagingOf(const Pass& pass) {
  extern __shared__ uint4 shared[];
  return pass.staged ? reinterpret_cast<T*>(shared) + Warp() * kWarpValues : nullptr;
}

// `Codes` holds a lane's 16 values: a uint4 of bytes, or a uint2 of nibbles.
template <class Codes>
__device__ __forceinline__ void StoreCodes(const QuantizeStage& stage, const Item& item,
                                           uint32_t row, Codes codes, void* staging) {
  constexpr uint32_t kPerByte = kLaneValues / sizeof(Codes);
  uint8_t* bytes = stage.y + uint64_t{row} * (stage.width / kPerByte);
  if (staging == nullptr) {
    auto* own = reinterpret_cast<Codes*>(bytes + item.column / kPerByte);
    if (item.column < stage.width) __stcs(own, codes);
    return;
  }
  __syncwarp();
  static_cast<Codes*>(staging)[Lane()] = codes;
  __syncwarp();
  CopyRun<1>(bytes + item.first / kPerByte, static_cast<uint8_t*>(staging),
             min(stage.width - item.first, kWarpValues) / kPerByte);
}

// Calls work(item, run) once the previous kernel has ended, if this warp has items with a row. The
// item is its first.
template <class T, Fan kFan, int kItemsPerWarp = 1, class Work>
__device__ __forceinline__ void WithOwnItem(const Pass& pass, const RowGrid& grid, Work work) {
  const QuantizeStage& stage = pass.stage;
  const RowMap& map = stage.map;
  if (GridWarp() >= grid.items) return;
  const uint32_t source = grid.segments.Quotient(GridWarp());
  const Item item(pass, source, (GridWarp() - source * grid.segments.value()) * kItemsPerWarp);
  const T* run = item.Run<T>(stage);

  if (map.slot_rows && item.column < stage.width) PrefetchIfEarly(map, run + Lane() * kLaneValues);
  if (kFan != Fan::kOne && map.slot_rows) grid.waves.FetchFirst(GridWarp());
  AwaitPreviousKernel();
  if (map.sparse && !HasAnyRow(map, item.source * pass.slots, pass.slots)) return;
  if (kFan != Fan::kOne) grid.waves.FetchNext(GridWarp());
  work(item, run);
}

// The items of the rows that a map's counts say are used. The warps stay, and share them.
struct CountedItems {
  // Launches `kernel` with a pass that has no counts, if its padding is skipped and the rest of it
  // matches `Preset`.
  template <class Preset, class AnyPass>
  static bool TryLaunch(CudaQueue& queue, void (*kernel)(AnyPass, CountedItems), AnyPass pass) {
    const RowMap counted = pass.stage.map;
    pass.stage.map.run_counts = {};
    pass.stage.map.sparse = false;
    if (counted.run_rows == 0 || !counted.skip_padding || !Matches<Preset>(pass)) return false;
    const int segments = CeilDiv(pass.stage.width, kWarpValues);
    const int most_blocks = 4 * Multiprocessors();
    const int64_t blocks = std::min<int64_t>(
        CeilDiv(int64_t{counted.rows} * segments, CountedRows::kWarps), most_blocks);
    Launch(queue, kernel, {blocks, CountedRows::kThreads}, pass,
           CountedItems{counted, counted.rows / counted.run_rows, Divisor(segments)});
    return true;
  }

  template <class Work>
  __device__ __forceinline__ void ForEach(const Pass& pass, Work work) const {
    AwaitPreviousKernel();
    const CountedRows rows(counted, runs);
    const uint32_t items = rows.size() * segments.value();
#pragma unroll 1
    for (uint32_t at = GridWarp(); at < items; at += gridDim.x * BlockWarps()) {
      const uint32_t number = segments.Quotient(at);
      work(Item(pass, rows.Row(number), at - number * segments.value()));
    }
  }

  RowMap counted;
  int runs;
  Divisor segments;
};

}  // namespace moed::internal
