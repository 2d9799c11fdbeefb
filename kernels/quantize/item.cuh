// A warp takes 512 columns of one source row, 16 to a lane. It finds each group's magnitude with
// shuffles, encodes once, and stores the bytes to each of the token's rows; only per-expert scales
// make it encode for each row. A whole-row scale gives the row one block. Any other group has its
// magnitude measured by an earlier pass of the same kernel.
#pragma once

#include "moed/kernels/quantize/pass.cuh"

namespace moed::internal {

__device__ __forceinline__ float BlockMagnitude(float magnitude) {
  __shared__ uint32_t by_warp[kWarpSize];
  const uint32_t bits = __reduce_max_sync(kAllLanes, __float_as_uint(magnitude));
  if (Lane() == 0) by_warp[Warp()] = bits;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(kAllLanes, Lane() < BlockWarps() ? by_warp[Lane()] : 0));
}

__device__ __forceinline__ uint32_t* MagnitudesOf(const QuantizeStage& stage, const Item& item) {
  return stage.magnitudes + int64_t{item.source} * stage.groups;
}

// Magnitudes are not negative, so their bits order as they do.
__device__ __forceinline__ void Measure(const QuantizeStage& stage, const Item& item,
                                        const LaneValues& values) {
  const int size = stage.options.group_size;
  int group = item.column / size;
  int left = size - item.column % size;
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    if (item.column + i >= stage.width) break;
    largest = fmaxf(largest, FiniteMagnitude(values[i]));
    if (--left > 0 && i + 1 < kLaneValues && item.column + i + 1 < stage.width) continue;
    atomicMax(MagnitudesOf(stage, item) + group++, __float_as_uint(largest));
    left = size;
    largest = 0;
  }
}

__device__ __forceinline__ float MeasuredScale(const QuantizeStage& stage, const Item& item,
                                               int group) {
  const uint32_t bits = MagnitudesOf(stage, item)[min(group, stage.groups - 1)];
  return ScaleFor(__uint_as_float(bits), stage.options);
}

__device__ __forceinline__ uint4 EncodeMeasured(const QuantizeStage& stage, const Item& item,
                                                const LaneValues& values) {
  const int size = stage.options.group_size;
  int group = item.column / size;
  int left = size - item.column % size;
  float scale = MeasuredScale(stage, item, group);
  LaneValues quotients;
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    if (left-- == 0) {
      scale = MeasuredScale(stage, item, ++group);
      left = size - 1;
    }
    quotients[i] = __fdiv_rn(values[i], scale);
  }
  return Narrow(quotients, stage.options.format);
}

__device__ __forceinline__ void StoreScale(const QuantizeStage& stage, int64_t row, int group,
                                           int64_t pitch, float scale) {
  const RowMap& map = stage.map;
  if (stage.options.scale_layout != ScaleLayout::kTransposedUe8m0) {
    map.scales[map.ScaleAt(row, group, pitch)] = __float_as_uint(scale);
    return;
  }
  auto* bytes = reinterpret_cast<uint8_t*>(map.scales + map.ScaleAt(row, group / 4, pitch));
  bytes[group % 4] = __float_as_uint(scale) >> 23;
  if (group != stage.groups - 1) return;
#pragma unroll 1
  for (int unused = group % 4 + 1; unused < 4; ++unused) bytes[unused] = 0;
}

// Stores the scales of the groups that start in this warp's columns.
__device__ __forceinline__ void StoreMeasuredScales(const QuantizeStage& stage, const Item& item,
                                                    int64_t row, int64_t pitch) {
  const int size = stage.options.group_size;
  const int end = min(CeilDiv(item.first + kWarpValues, size), stage.groups);
  for (int group = CeilDiv(item.first, size) + Lane(); group < end; group += kWarpSize) {
    StoreScale(stage, row, group, pitch, MeasuredScale(stage, item, group));
  }
}

// A lane's group, where the lanes work out the scale themselves.
struct Group {
  __device__ __forceinline__ Group(const Pass& pass, const Item& item) {
    if (pass.scope == GroupScope::kBlock) {
      if (item.segment == 0) index = 0;
    } else if (pass.scope == GroupScope::kLanes) {
      const uint32_t size = pass.stage.options.group_size;
      lanes = size / kLaneValues;
      if ((item.column & -size) < pass.stage.width) index = item.column / size;
    }
  }

  // The group's lanes share the batch's rows, of which there are at most `slots`.
  template <Fan kFan>
  __device__ __forceinline__ void StoreScales(const QuantizeStage& stage,
                                              const SlotBatch<kFan>& batch, int slots,
                                              int64_t pitch, float scale) const {
    const int own = Lane() & (lanes - 1);
    const int count = kFan == Fan::kOne ? 1 : kFan == Fan::kFew ? kFewSlots : min(slots, kWarpSize);
#pragma unroll 1
    for (int first = 0; first < count; first += lanes) {
      const int row = batch.Of(first + own, batch.row);
      if (index >= 0 && row >= 0 && (kFan != Fan::kOne || own == 0))
        StoreScale(stage, row, index, pitch, scale);
    }
  }

  int index = -1;  // where this warp stores the scale
  int lanes = kWarpSize;
};

template <class T, Fan kFan>
__device__ __forceinline__ void QuantizeItem(const Pass& pass, const Item& item, const T* run) {
  const QuantizeStage& stage = pass.stage;
  const RowMap& map = stage.map;
  const bool given = pass.scope == GroupScope::kGiven;
  const bool measured = pass.scope == GroupScope::kMeasured;
  T* staging = StagingOf<T>(pass);
  const auto given_scale = [&](const SlotBatch<kFan>& batch) {
    return given && batch.row >= 0 ? stage.GivenScale(batch.slot) : 0;
  };

  LaneSource<T> source;
  source.Load(stage, run, stage.width - item.first, staging, ReadFor(kFan));
  SlotBatch<kFan> batch = item.Slots<kFan>(pass, 0);
  float scale = given_scale(batch);
  LaneValues values;
  source.Transform(stage, item.source, values);
  if (pass.scope == GroupScope::kMeasuring) return Measure(stage, item, values);

  const float magnitude = Magnitude(values);
  uint4 bytes{};
  const Group group(pass, item);
  if (measured) {
    bytes = EncodeMeasured(stage, item, values);
  } else if (!given) {
    const float finite = FiniteMagnitude(values, magnitude);
    scale = ScaleFor(
        pass.scope == GroupScope::kBlock ? BlockMagnitude(finite) : WarpMax(finite, group.lanes),
        stage.options);
    bytes = Encode(values, magnitude, scale, stage.options.format);
  }

  const bool stores_scales = !given && map.scales != nullptr;
  const int64_t pitch = stores_scales && map.transposed ? map.ScalePitch() : 0;
  float encoded_with = 0;
  for (int done = kWarpSize;; done += kWarpSize) {
    batch.ForEachRow([&](int lane, int row) {
      if (const float own = given ? batch.Of(lane, scale) : 0; own != encoded_with) {
        bytes = own == 0 ? uint4{} : Encode(values, magnitude, own, stage.options.format);
        encoded_with = own;
      }
      if (stage.y != nullptr) StoreCodes(stage, item, row, bytes, staging);
      if (stores_scales && measured) StoreMeasuredScales(stage, item, row, pitch);
    });
    if (stores_scales && !measured)
      group.StoreScales(stage, batch, pass.slots - done + kWarpSize, pitch, scale);
    if (item.segment == 0) batch.StoreRowWeights(map);
    if (kFan != Fan::kMany || done >= pass.slots) return;
    batch = item.Slots<kFan>(pass, done);
    if (given) scale = given_scale(batch);
  }
}

}  // namespace moed::internal
