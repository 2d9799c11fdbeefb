#pragma once

#include "moed/kernels/core/cuda/warp.cuh"
#include "moed/kernels/rows/row_map.h"

namespace moed::internal {

// Numbers the rows that a map's `run_counts` say are used, so that a kernel's time follows them and
// not the padding. A whole warp works on one of these, and each lane sums a stretch of the runs.
class CountedRows {
 public:
  __device__ __forceinline__ CountedRows(const RowMap& map, int runs)
      : map_(map), runs_(runs), lane_runs_(CeilDiv(runs, kWarpSize)) {
    int own = 0;
#pragma unroll 8
    for (int i = 0; i < lane_runs_; ++i) own += Count(Lane() * lane_runs_ + i);
    through_ = RunningSum(own);
    before_ = through_ - own;
  }

  __device__ __forceinline__ uint32_t size() const { return FromLane(through_, kWarpSize - 1); }

  // For a `number` below size().
  __device__ __forceinline__ int Row(int number) const {
    const int stretch = __ffs(__ballot_sync(kAllLanes, through_ > number)) - 1;
    number -= FromLane(before_, stretch);
    for (int first = stretch * lane_runs_; first < runs_; first += kWarpSize) {
      const int count = Count(first + Lane());
      const int through = RunningSum(count);
      if (const int lane = __ffs(__ballot_sync(kAllLanes, through > number)) - 1; lane >= 0) {
        return (first + lane) * map_.run_rows + number - FromLane(through - count, lane);
      }
      number -= FromLane(through, kWarpSize - 1);
    }
    return 0;  // Only a caller who rewrites the counts meanwhile gets here.
  }

 private:
  __device__ __forceinline__ int Count(int run) const {
    return run < runs_ ? map_.RunCount(run) : 0;
  }

  const RowMap& map_;
  int runs_;
  int lane_runs_;
  int through_;  // the rows of this lane's stretch and of the earlier ones
  int before_;
};

}  // namespace moed::internal
