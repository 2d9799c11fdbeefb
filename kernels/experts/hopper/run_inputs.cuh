#pragma once

#include "moed/kernels/experts/tile_loads.cuh"

namespace moed::internal::hopper {

// Hopper's multiplications pair lane t's weights with word t of each chunk of inputs. So for
// weights that are decoded in runs, this fills source_copy with pair i of run t as word t of chunk
// i. A block takes a row.
template <bool kAligned>
__global__ void RunInputsKernel(const __grid_constant__ ProjectStage stage, uint32_t chunks) {
  constexpr uint32_t kRunPairs = kRunInputs / 2;
  const GlobalRows source = InputRowsOf(stage.source);
  const int64_t row = blockIdx.x;
  AwaitPreviousKernel();
  // The rows of no expert were never written.
  const int64_t rows = stage.second ? stage.FirstRow(stage.matrices.experts) : stage.source.rows;
  if (row >= rows * PlanesOf(stage)) return;

  const auto* from = reinterpret_cast<const uint16_t*>(source.base + row * source.row_stride);
#pragma unroll 4
  for (uint32_t chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x) {
    const uint32_t within = chunk % kRunPairs;
    Pairs pairs;
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const uint32_t at = 2 * (4 * (chunk - within) + run * kRunPairs + within);
      if (2 * at >= source.row_bytes) {
        pairs.words[run] = 0;
      } else {
        pairs.words[run] = kAligned ? *reinterpret_cast<const uint32_t*>(from + at)
                                    : from[at] | from[at + 1] << 16U;
      }
    }
    reinterpret_cast<uint4*>(stage.source_copy)[row * chunks + chunk] = BitCast<uint4>(pairs);
  }
}

inline void CopyInputsInRuns(const ProjectStage& stage, CudaQueue& queue) {
  const bool aligned =
      PlanesOf(stage) > 1 || reinterpret_cast<uintptr_t>(stage.source.values) % 4 == 0;
  Launch(queue, aligned ? RunInputsKernel<true> : RunInputsKernel<false>,
         {.blocks = int64_t{stage.source.rows} * PlanesOf(stage), .followed = true}, stage,
         stage.source.CopyRowBytes() / kChunkBytes);
}

}  // namespace moed::internal::hopper
