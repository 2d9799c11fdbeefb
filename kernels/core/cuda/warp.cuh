#pragma once

#include <cstdint>

namespace moed::internal {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int Warp() { return threadIdx.x / kWarpSize; }
__device__ __forceinline__ int BlockWarps() { return blockDim.x / kWarpSize; }
__device__ __forceinline__ uint32_t GridWarp() { return blockIdx.x * BlockWarps() + Warp(); }
__device__ __forceinline__ unsigned LowerLanes() { return (1U << Lane()) - 1; }

template <class T>
__device__ __forceinline__ T FromLane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// Removes the lowest lane from a set and returns it, or -1 if there is none.
__device__ __forceinline__ int PopLane(unsigned& lanes) {
  const int lane = __ffs(lanes) - 1;
  lanes &= lanes - 1;
  return lane;
}

// The sum of this lane's value and those of the lower lanes.
__device__ __forceinline__ int RunningSum(int value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, step);
    if (Lane() >= step) value += earlier;
  }
  return value;
}

// Over each run of kSpan lanes, all of which get the same bits.
template <int kSpan = kWarpSize>
__device__ __forceinline__ float WarpSum(float value) {
#pragma unroll
  for (int step = 1; step < kSpan; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

// Over each run of `span` lanes, a power of two.
template <class T>
__device__ __forceinline__ T WarpMax(T value, int span = kWarpSize) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    if (step >= span) break;
    value = max(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

}  // namespace moed::internal
