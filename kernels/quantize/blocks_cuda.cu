// The block formats. A warp encodes its item once and stores it to each of the source's rows; only
// NVFP4's per-expert scales make it encode for each row.
#include "moed/kernels/core/cuda/kept.cuh"
#include "moed/kernels/quantize/encode_blocks.cuh"
#include "moed/kernels/quantize/pass.cuh"

namespace moed::internal {
namespace {

struct BlockPass : Pass {
  BlockScales scales;
};

template <Fan kFan>
__device__ __forceinline__ OuterScale OuterScaleOf(const QuantizeStage& stage,
                                                   const SlotBatch<kFan>& batch) {
  const bool given = stage.options.format == Format::kNvfp4 && stage.given_scales;
  return given && batch.row >= 0 ? OuterScale::Of(stage.GivenScale(batch.slot)) : OuterScale();
}

constexpr uint32_t kNoScale = UINT32_MAX;

// The BlockOffset of the lane's scale, or kNoScale. Both lanes of an MX block store it, and those
// past the row's end fill a swizzled tile.
__device__ __forceinline__ uint32_t OwnScale(const BlockPass& pass, const Item& item) {
  const int shift = pass.stage.options.format == Format::kNvfp4 ? 4 : 5;
  const uint32_t block = static_cast<uint32_t>(item.column) >> shift;
  const bool stores = pass.scales.data != nullptr && block < pass.scales.columns;
  return stores ? pass.scales.BlockOffset(block) : kNoScale;
}

// `row_scales` is the row's RowOffset.
__device__ __forceinline__ void StoreBlocks(const BlockPass& pass, const Item& item, int row,
                                            uint64_t row_scales, uint32_t own_scale,
                                            const LaneCodes& encoded, void* staging) {
  const QuantizeStage& stage = pass.stage;
  uint8_t* scale = pass.scales.data + row_scales + own_scale;
  if (own_scale != kNoScale) *scale = item.column < stage.width ? encoded.scale : 0;
  if (stage.y == nullptr) return;
  const uint4& codes = encoded.codes;
  stage.options.format == Format::kMxfp8
      ? StoreCodes(stage, item, row, codes, staging)
      : StoreCodes(stage, item, row, uint2{codes.x, codes.y}, staging);
}

// For aligned rows, where token t has row t. A warp has kItems items from `first` on, which share
// the work of finding their place. That matters where the arithmetic takes nearly as long as the
// memory. An item is kRows neighbouring rows, and that many times narrower.
template <class T, int kItems, int kRows = 1>
__device__ __forceinline__ void QuantizeRowForRow(const BlockPass& pass, const Item& first) {
  constexpr int kColumns = kWarpValues / kRows;
  const QuantizeStage& stage = pass.stage;
  const uint32_t part = Lane() / (kWarpSize / kRows);
  const uint32_t row =
      kRows == 1 ? first.source : min(first.source * kRows + part, stage.map.tokens - 1U);
  // A lane's item starts where it would if the lower lanes were in the same row.
  const auto item_at = [&](int i) {
    Item item(pass, row, first.segment + i - part, kColumns);
    item.token = row;  // which spares the division by the slots
    return item;
  };
  LaneSource<T> sources[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const T* run =
        item_at(0).template Run<T>(stage) + i * kColumns * (stage.options.interleaved ? 2 : 1);
    sources[i].Load(stage, run, stage.width - item_at(i).first, nullptr, Read::kPlain);
  }
  const SlotBatch<Fan::kOne> batch(stage.map, row, 1);
  const OuterScale outer = OuterScaleOf(stage, batch);
  const uint64_t row_scales = pass.scales.RowOffset(batch.row);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (i > 0 && static_cast<int>(first.segment + i) * kColumns >= stage.width) return;
    const Item item = item_at(i);
    LaneValues values;
    sources[i].Transform(stage, item.source, values);
    const LaneCodes encoded = BlockEncoder(stage.options, sources[i], values).Encode(outer);
    StoreBlocks(pass, item, batch.row, row_scales, OwnScale(pass, item), encoded, nullptr);
  }
}

template <class T>
__device__ __forceinline__ void QuantizeToRows(const BlockPass& pass, const Item& item,
                                               const T* run) {
  const QuantizeStage& stage = pass.stage;
  T* staging = StagingOf<T>(pass);
  LaneSource<T> source;
  source.Load(stage, run, stage.width - item.first, staging, Read::kOnce);
  SlotBatch<Fan::kMany> batch = item.Slots<Fan::kMany>(pass, 0);
  OuterScale outer = OuterScaleOf(stage, batch);
  LaneValues values;
  source.Transform(stage, item.source, values);
  const BlockEncoder encoder(stage.options, source, values);
  const bool encodes_each = stage.options.format == Format::kNvfp4 && stage.given_scales;
  const uint32_t own_scale = Kept(OwnScale(pass, item));
#pragma unroll
  for (float& value : values) value = Kept(value);
  LaneCodes encoded = encodes_each ? LaneCodes{} : encoder.Encode({});
  float encoded_with = 0;
  for (int done = kWarpSize;; done += kWarpSize) {
    const uint64_t row_scales = Kept(pass.scales.RowOffset(batch.row));
    batch.ForEachRow([&](int lane, int row) {
      if (const float own = encodes_each ? FromLane(outer.value, lane) : 0; own != encoded_with) {
        encoded = encoder.Encode({own, FromLane(outer.inverse, lane)});
        encoded_with = own;
      }
      StoreBlocks(pass, item, row, FromLane(row_scales, lane), own_scale, encoded, staging);
    });
    if (item.segment == 0) batch.StoreRowWeights(stage.map);
    if (done >= pass.slots) return;
    batch = item.Slots<Fan::kMany>(pass, done);
    outer = OuterScaleOf(stage, batch);
  }
}

// The rows that round swizzled scales up to whole tiles. Each is the work of a warp.
MOED_HOST_DEVICE int FillerRows(const BlockPass& pass) {
  return pass.scales.swizzled ? -pass.stage.map.rows & (kSwizzledRows - 1) : 0;
}

__device__ __forceinline__ void FinishBlockRows(const BlockPass& pass, const RowGrid& grid) {
  const BlockScales& scales = pass.scales;
  const auto zero_scales = [&](uint32_t row) {
    if (scales.data == nullptr) return;
#pragma unroll 1
    for (int block = Lane(); block < scales.columns; block += kWarpSize) {
      scales.data[scales.RowOffset(row) + scales.BlockOffset(block)] = 0;
    }
  };
  FinishRows(pass.stage.map, grid, pass.stage.y, RowBytes(pass.stage), zero_scales);
  const uint32_t warp = GridWarp() - grid.item_blocks * BlockWarps();
  if (warp < FillerRows(pass)) zero_scales(pass.stage.map.rows + warp);
}

// This, the presets' items to a warp, and the blocks that must fit an SM were measured on the H200.
constexpr int kBlockWarps = 4;
constexpr int kThreads = kBlockWarps * kWarpSize;

template <class T, class Preset>
__global__ void __launch_bounds__(kThreads, 6)
    BlockScatterKernel(const __grid_constant__ BlockPass given,
                       const __grid_constant__ RowGrid grid) {
  const BlockPass pass = Fixed<Preset>(given);
  if (blockIdx.x >= grid.item_blocks) return FinishBlockRows(pass, grid);
  WithOwnItem<T, Fan::kMany>(
      pass, grid, [&](const Item& item, const T* run) { QuantizeToRows(pass, item, run); });
}

template <class T, class Preset>
__global__ void __launch_bounds__(kThreads, Preset::kBlocksPerSm)
    BlockQuantizeKernel(const __grid_constant__ BlockPass given,
                        const __grid_constant__ RowGrid grid) {
  const BlockPass pass = Fixed<Preset>(given);
  if (blockIdx.x >= grid.item_blocks) return FinishBlockRows(pass, grid);
  WithOwnItem<T, Fan::kOne, Preset::kItems>(pass, grid, [&](const Item& item, const T* /*run*/) {
    QuantizeRowForRow<T, Preset::kItems, Preset::kRows>(pass, item);
  });
}

template <class T, class Preset>
__global__ void __launch_bounds__(CountedRows::kThreads, 4)
    BlockQuantizeCountedKernel(const __grid_constant__ BlockPass given,
                               const __grid_constant__ CountedItems items) {
  const BlockPass pass = Fixed<Preset>(given);
  items.ForEach(pass, [&](const Item& item) { QuantizeRowForRow<T, 1>(pass, item); });
}

MOED_HOST_DEVICE void FixBlockPass(BlockPass& pass, auto& fix, bool mapped) {
  FixCommonPass(pass, fix, mapped);
  fix(pass.scales.data, Present());
  fix(pass.stage.map.scales, nullptr);
  if (!mapped) fix(pass.stage.map.slots_per_token, 1);
}

MOED_HOST_DEVICE void FixPlainBlocks(BlockPass& pass, auto& fix, Format format, bool mapped) {
  fix(pass.stage.options.format, format);
  fix(pass.stage.options.activation, Activation::kNone);
  fix(pass.stage.options.interleaved, false);
  FixBlockPass(pass, fix, mapped);
}

// Quantize without an activation.
template <Format kFormat>
struct PlainBlocks {
  static constexpr int kItems = ValuesPerByte(kFormat);
  static constexpr int kRows = 1;
  static constexpr int kBlocksPerSm = 12;

  static MOED_HOST_DEVICE void Fix(BlockPass& pass, auto& fix) {
    FixPlainBlocks(pass, fix, kFormat, /*mapped=*/false);
  }
};

// The same for NVFP4 with swizzled scales, whose many small writes would bound the time. Those of
// two neighbouring rows lie side by side, and so become one.
struct SwizzledNvfp4Blocks : PlainBlocks<Format::kNvfp4> {
  static constexpr int kRows = 2;

  static MOED_HOST_DEVICE void Fix(BlockPass& pass, auto& fix) {
    PlainBlocks::Fix(pass, fix);
    fix(pass.scales.swizzled, true);
    fix(pass.stage.options.hadamard, OtherThan<int>{kMostHadamard});  // which takes a whole warp
  }
};

// The same for Permute and Dispatch.
template <Format kFormat>
struct MappedBlocks {
  static MOED_HOST_DEVICE void Fix(BlockPass& pass, auto& fix) {
    FixPlainBlocks(pass, fix, kFormat, /*mapped=*/true);
  }
};

// Quantize to any block format, without a Hadamard transform.
struct UnrotatedBlocks {
  static MOED_HOST_DEVICE void Fix(BlockPass& pass, auto& fix) {
    fix(pass.stage.options.hadamard, 0);
    FixBlockPass(pass, fix, /*mapped=*/false);
  }
};

// The same to one format, after any activation.
template <Format kFormat>
struct ActivatedBlocks {
  static constexpr int kItems = 2;
  static constexpr int kRows = 1;
  static constexpr int kBlocksPerSm = 7;

  static MOED_HOST_DEVICE void Fix(BlockPass& pass, auto& fix) {
    UnrotatedBlocks::Fix(pass, fix);
    fix(pass.stage.options.format, kFormat);
    fix(pass.stage.options.activation, OtherThan<Activation>{Activation::kNone});
  }
};

template <class T>
void RunAs(const BlockQuantizeStage& stage, CudaQueue& queue) {
  const BlockPass pass{PassLaunch(stage.rows, GroupScope::kLanes).pass, stage.scales};
  auto* kernel = BlockScatterKernel<T, AnyCall>;
  int items_per_warp = 1;
  int item_rows = 1;
  if constexpr (sizeof(T) == 2) {
    // Counts with swizzled scales come in whole tiles, so they have no filler rows.
    auto* counted = BlockQuantizeCountedKernel<T, UnrotatedBlocks>;
    if (CountedItems::TryLaunch<UnrotatedBlocks>(queue, counted, pass)) return;
    const auto offer = [&]<class Preset>(Preset) {
      if (!Matches<Preset>(pass)) return;
      kernel = BlockQuantizeKernel<T, Preset>;
      items_per_warp = Preset::kItems;
      item_rows = Preset::kRows;
    };
    const auto offer_format = [&]<Format kFormat>() {
      using Mapped = MappedBlocks<kFormat>;
      if (Matches<Mapped>(pass)) kernel = BlockScatterKernel<T, Mapped>;
      offer(PlainBlocks<kFormat>());
      offer(ActivatedBlocks<kFormat>());
    };
    offer_format.template operator()<Format::kMxfp8>();
    offer_format.template operator()<Format::kMxfp4>();
    offer_format.template operator()<Format::kNvfp4>();
    offer(SwizzledNvfp4Blocks());
  }
  PassLaunch launch(stage.rows, GroupScope::kLanes, kBlockWarps, items_per_warp, item_rows);
  RowGrid& grid = launch.grid;
  grid.padding_blocks = std::max(grid.padding_blocks, CeilDiv(FillerRows(pass), grid.block_warps));
  Launch(queue, kernel, launch.Shape(), BlockPass{launch.pass, stage.scales}, grid);
}

}  // namespace

void RunOnCuda(const BlockQuantizeStage& stage, CudaQueue& queue) {
  WithFloatType(stage.rows.dtype, [&]<class T>(T) { RunAs<T>(stage, queue); });
}

}  // namespace moed::internal
