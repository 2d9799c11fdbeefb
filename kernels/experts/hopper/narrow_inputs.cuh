#pragma once

#include <cuda_fp8.h>

#include <array>

#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/core/cuda/values.cuh"
#include "moed/kernels/experts/project_stages.h"

namespace moed::internal::hopper {

constexpr int kNarrowWarps = 4;
constexpr int kNarrowValues = kPerVector<__nv_bfloat16>;

// Fills source_copy and source_scales, with a warp for each row. FP8 has 15 binades of normal
// values, so one scale serves a whole row, and the GEMM need not apply one for each block. Unlike
// Quantize this lets an infinity into the scale, so that such a token's answer is not finite
// either. The width is a multiple of kNarrowValues.
template <bool kAligned>
__global__ void __launch_bounds__(kNarrowWarps* kWarpSize)
    NarrowInputsKernel(const __grid_constant__ ProjectStage stage) {
  constexpr float kLargestCode = 448;
  const int64_t row = GridThread() / kWarpSize;
  const int width = stage.source.width;
  AwaitPreviousKernel();
  // The rows of no expert were never written.
  if (row >= stage.source.rows || (stage.second && !stage.HasExpert(row))) return;

  const auto* from = static_cast<const uint16_t*>(stage.source.values) + row * width;
  const auto for_each_run = [&](auto work) {
#pragma unroll 4
    for (int at = Lane() * kNarrowValues; at < width; at += kWarpSize * kNarrowValues) {
      float values[kNarrowValues];
      if constexpr (kAligned) {
        Unpack<__nv_bfloat16>(*reinterpret_cast<const uint4*>(from + at), values);
      } else {
#pragma unroll
        for (int i = 0; i < kNarrowValues; ++i) values[i] = Bf16ToFloat(from[at + i]);
      }
      work(at, values);
    }
  };
  float largest = 0x1p-100F;
  for_each_run([&](int, const float* values) {
#pragma unroll
    for (int i = 0; i < kNarrowValues; ++i) largest = fmaxf(largest, fabsf(values[i]));
  });
  largest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
  if (Lane() == 0) stage.source_scales[row] = largest / kLargestCode;
  for_each_run([&, factor = kLargestCode / largest](int at, const float* values) {
    std::array<uint16_t, kNarrowValues / 2> codes;
#pragma unroll
    for (int i = 0; i < kNarrowValues / 2; ++i) {
      codes[i] = __nv_cvt_float2_to_fp8x2({values[2 * i] * factor, values[2 * i + 1] * factor},
                                          __NV_SATFINITE, __NV_E4M3);
    }
    *reinterpret_cast<uint2*>(stage.source_copy + row * width + at) = BitCast<uint2>(codes);
  });
}

inline void NarrowInputs(const ProjectStage& stage, CudaQueue& queue) {
  const Grid grid{.blocks = CeilDiv(stage.source.rows, kNarrowWarps),
                  .threads = kNarrowWarps * kWarpSize,
                  .followed = true};
  const bool aligned = AlignedTo16(0, stage.source.values);
  Launch(queue, aligned ? NarrowInputsKernel<true> : NarrowInputsKernel<false>, grid, stage);
}

}  // namespace moed::internal::hopper
