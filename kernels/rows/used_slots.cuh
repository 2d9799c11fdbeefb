// A mask gives a token a slot for every expert, and few of those have a row. Taking them 32 at a
// time would wait for memory once for each, so a warp reads many and packs the used ones.
#pragma once

#include "moed/kernels/core/arrays.h"
#include "moed/kernels/core/cuda/warp.cuh"

namespace moed::internal {

struct LaneSlots {
  int offset;   // of this lane's slot
  int count;    // lanes from here on have none
  int covered;  // the offset at which the search goes on
};

// The lane of `lanes` that has `rank` of them below it.
__device__ __forceinline__ int NthLane(unsigned lanes, int rank) {
  int lane = 0;
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    if (__popc(lanes & ((1U << (lane + step)) - 1)) <= rank) lane += step;
  }
  return lane;
}

// The first of `slots` > 0 slots whose row is not -1, in their order.
template <class Index>
__device__ __forceinline__ LaneSlots FindUsedSlots(const Index* rows, int slots) {
  constexpr int kRuns = 8;
  Index held[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int offset = run * kWarpSize + Lane();
    held[run] = offset < slots ? rows[offset] : -1;
  }
  int found = 0;
  int own_start = 0;
  int own_rank = 0;
  unsigned own_lanes = 0;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const unsigned lanes = __ballot_sync(kAllLanes, held[run] != -1);
    if (found <= Lane()) {
      own_start = run * kWarpSize;
      own_rank = Lane() - found;
      own_lanes = lanes;
    }
    found += __popc(lanes);
  }
  const int offset = own_start + NthLane(own_lanes, own_rank);
  if (found <= kWarpSize) return {offset, found, kRuns * kWarpSize};
  return {offset, kWarpSize, FromLane(offset, kWarpSize - 1) + 1};
}

__device__ __forceinline__ LaneSlots FindUsedSlots(const IndexArray& rows, int first, int slots) {
  return rows.wide ? FindUsedSlots(static_cast<const int64_t*>(rows.data) + first, slots)
                   : FindUsedSlots(static_cast<const int32_t*>(rows.data) + first, slots);
}

}  // namespace moed::internal
