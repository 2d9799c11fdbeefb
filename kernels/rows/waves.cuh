// Reads that are mixed into a stream of writes cost DRAM a turnaround each. So a scatter's sources
// are fetched into L2 a wave at a time, by the first warps of the wave before. The lines stay until
// a streaming load reads them, so the kernel must load that way. Constants measured on the H100.
#pragma once

#include "moed/kernels/core/cuda/divisor.cuh"
#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/core/cuda/warp.cuh"
#include "moed/kernels/rows/row_map.h"

namespace moed::internal {

class Waves {
 public:
  Waves() = default;

  // For a grid with `segments` warps to each token.
  Waves(const RowMap& map, const void* x, int64_t token_bytes, int segments) {
    const int64_t bytes = map.tokens * token_bytes;
    if (map.sparse || map.slots_per_token == 1 || bytes <= kWaveBytes || token_bytes > kWaveBytes) {
      return;
    }
    const int tokens = kWaveBytes / token_bytes;
    x_ = static_cast<const uint8_t*>(x);
    bytes_ = bytes;
    wave_bytes_ = tokens * token_bytes;
    wave_warps_ = Divisor(tokens * segments);
  }

  // Before AwaitPreviousKernel: DRAM is idle while the plan is made.
  __device__ __forceinline__ void FetchFirst(uint32_t warp) const {
    if (warp < kWaveBytes / (kWarpSize * kLineBytes) && LineOf(warp) < wave_bytes_)
      Fetch(LineOf(warp));
  }

  __device__ __forceinline__ void FetchNext(uint32_t warp) const {
    if (x_ == nullptr) return;
    const uint32_t wave = wave_warps_.Quotient(warp);
    const uint32_t within = LineOf(warp - wave * wave_warps_.value());
    const int64_t at = int64_t{wave + 1} * wave_bytes_ + within;
    if (within < wave_bytes_ && at < bytes_) Fetch(at);
  }

 private:
  static constexpr int kWaveBytes = 3584 << 10;
  static constexpr int kLineBytes = 128;

  static __device__ __forceinline__ uint32_t LineOf(uint32_t warp) {
    return (warp * kWarpSize + Lane()) * kLineBytes;
  }
  __device__ __forceinline__ void Fetch(int64_t at) const {
    asm volatile("prefetch.global.L2::evict_last [%0];" ::"l"(x_ + at));
  }

  const uint8_t* x_ = nullptr;
  int64_t bytes_ = 0;
  uint32_t wave_bytes_ = 0;
  Divisor wave_warps_{1};
};

// A long scatter runs fastest with few stores in flight, which then reach DRAM nearly in order.
// For blocks of four warps; see Grid::blocks_per_sm.
inline int ScatterBlocksPerSm(const RowMap& map, int64_t row_bytes) {
  constexpr int64_t kLongBytes = 192 << 20;
  const int64_t rows = std::min<int64_t>(map.rows, int64_t{map.tokens} * map.slots_per_token);
  if (map.sparse || map.slots_per_token > kWarpSize || rows * row_bytes < kLongBytes) return 0;
  const int rows_per_token = rows / map.tokens;
  // The H200's wider memory bus takes a third more.
  const int rows_at_once = DeviceAttribute(cudaDevAttrGlobalMemoryBusWidth) > 5120 ? 32 : 24;
  return rows_per_token < 4 ? 0 : std::max(rows_at_once / rows_per_token, 3);
}

}  // namespace moed::internal
