#pragma once

#include "moed/kernels/core/cuda/warp.cuh"
#include "moed/kernels/rows/row_map.h"

namespace moed::internal {

// Numbers the rows that a map's `run_counts` say are used, so that a kernel's time follows them and
// not the padding. A whole block makes one of these, and each thread sums a stretch of the runs.
class CountedRows {
 public:
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kWarpSize;

  __device__ __forceinline__ CountedRows(const RowMap& map, int runs)
      : map_(map), runs_(runs), stretch_(CeilDiv(runs, kThreads)) {
    __shared__ int warp_sums[kWarps][kWarpSize];
    int own = 0;
#pragma unroll 1
    for (int i = 0; i < stretch_; ++i) own += Count(threadIdx.x * stretch_ + i);
    warp_sums[Warp()][Lane()] = RunningSum(own);
    __syncthreads();
    warp_sums_ = warp_sums;
    through_ = RunningSum(Lane() < kWarps ? warp_sums[Lane()][kWarpSize - 1] : 0);
  }

  __device__ __forceinline__ uint32_t size() const { return FromLane(through_, kWarpSize - 1); }

  // For a `number` below size(), which a whole warp asks about.
  __device__ __forceinline__ int Row(int number) const {
    const int warp = Skip(through_, number);
    int run = (warp * kWarpSize + Skip(warp_sums_[warp][Lane()], number)) * stretch_;
    for (const int last = min(run + stretch_, runs_) - 1; run < last; ++run) {
      const int count = Count(run);
      if (number < count) break;
      number -= count;
    }
    // Only a caller who rewrites the counts meanwhile can take `number` past its run.
    return run * map_.run_rows + min(number, map_.run_rows - 1);
  }

 private:
  // Finds the first lane whose running sum is above `number`, and counts that from there.
  static __device__ __forceinline__ int Skip(int through, int& number) {
    const int lane = __popc(__ballot_sync(kAllLanes, through <= number));
    const int before = FromLane(through, max(lane - 1, 0));
    if (lane > 0) number -= before;
    return lane;
  }

  __device__ __forceinline__ int Count(int run) const {
    return run < runs_ ? map_.RunCount(run) : 0;
  }

  const RowMap& map_;
  int runs_;
  int stretch_;
  const int (*warp_sums_)[kWarpSize];  // each warp's running sums
  int through_;                        // lane w has the rows of the warps up to w
};

}  // namespace moed::internal
