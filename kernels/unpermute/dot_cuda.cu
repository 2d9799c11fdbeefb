// A block takes one token and a few of its rows at a time, so that each load of the token serves
// them all. Partial sums meet in a fixed order, which keeps the bits repeatable.
#include "moed/kernels/core/cuda/values.cuh"
#include "moed/kernels/rows/row_map.cuh"
#include "moed/kernels/unpermute/unpermute_stages.h"

namespace moed::internal {
namespace {

constexpr int kWarps = 8;
constexpr int kRowsInFlight = 4;

// This warp's share of the token's dot with each row that is not -1.
template <class T, bool kAligned>
__device__ __forceinline__ void PartialDots(const DotStage& stage, const int* rows, float* dots) {
  using Part = Fragment<T, kAligned>;
  const int width = stage.x == nullptr ? 0 : stage.width;
  const T* x = static_cast<const T*>(stage.x) + int64_t{blockIdx.x} * width;
  for (int first = Warp() * Part::kRun; first < width; first += kWarps * Part::kRun) {
    Part token;
    Part parts[kRowsInFlight];
    token.Load(x, first, width);
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      parts[r].Load(static_cast<const T*>(stage.y) + int64_t{rows[r]} * width, first,
                    rows[r] < 0 ? 0 : width);
    }
    float left[Part::kSize];
    token.ToFloats(left);
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      float right[Part::kSize];
      parts[r].ToFloats(right);
#pragma unroll
      for (int i = 0; i < Part::kSize; ++i) dots[r] = fmaf(left[i], right[i], dots[r]);
    }
  }
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    DotKernel(const __grid_constant__ DotStage stage) {
  __shared__ float partial[kWarps][kWarpSize];  // by warp and slot
  const int slots = stage.map.slots_per_token;
  AwaitPreviousKernel();
  // A batch may skip slots without a row. The loop's first barrier comes before any other store.
  for (int slot = threadIdx.x; slots > kWarpSize && slot < slots; slot += blockDim.x) {
    stage.dots[blockIdx.x * slots + slot] = 0;
  }
  for (int done = 0; done < slots;) {
    const auto batch = NextBatch<Fan::kMany>(stage.map, blockIdx.x * slots, slots, done);
    float mine = 0;
    for (unsigned lanes = batch.LanesWithRows(); lanes != 0;) {
      int owners[kRowsInFlight];
      int rows[kRowsInFlight];
      float dots[kRowsInFlight] = {};
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        owners[r] = PopLane(lanes);
        rows[r] = owners[r] < 0 ? -1 : FromLane(batch.row, owners[r]);
      }
      PartialDots<T, kAligned>(stage, rows, dots);
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        const float sum = WarpSum(dots[r]);
        if (owners[r] == Lane()) mine = sum;
      }
    }
    partial[Warp()][Lane()] = mine;
    __syncthreads();
    if (Warp() == 0 && batch.present) {
      float sum = 0;
      for (const float* by_slot : partial) sum += by_slot[Lane()];
      if (stage.row_addends && batch.row >= 0) sum += stage.row_addends[batch.row];
      stage.dots[batch.slot] = sum;
    }
    __syncthreads();
  }
}

}  // namespace

void RunOnCuda(const DotStage& stage, CudaQueue& queue) {
  const bool aligned = AlignedTo16(int64_t{stage.width} * SizeOf(stage.dtype), stage.x, stage.y);
  WithFloatType(stage.dtype, [&]<class T>(T) {
    Launch(queue, aligned ? DotKernel<T, true> : DotKernel<T, false>,
           {stage.map.tokens, kWarps * kWarpSize}, stage);
  });
}

}  // namespace moed::internal
