// A gate's matrix has too few rows to fill the GPU with tiles. So for a small batch, a block takes
// a few experts and tokens, and its threads share the length of the rows.
#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/core/cuda/values.cuh"
#include "moed/kernels/experts/activation.h"
#include "moed/kernels/forward/forward.h"
#include "moed/kernels/forward/forward_stages.h"

namespace moed::internal {
namespace {

constexpr int kGateThreads = 256;
constexpr int kRunValues = 8;

// Eight values of a row from `column` on, with zeros past its end.
template <bool kAlignedBf16>
__device__ __forceinline__ void LoadRun(const FloatArray& rows, int64_t row, int column, int width,
                                        float (&values)[kRunValues]) {
  const int64_t at = row * width + column;
  if constexpr (kAlignedBf16) {
    Unpack<__nv_bfloat16>(static_cast<const uint4*>(rows.data)[at / kRunValues], values);
  } else if (width % kRunValues != 0 || !AlignedTo16(0, rows.data)) {
#pragma unroll
    for (int i = 0; i < kRunValues; ++i) values[i] = column + i < width ? rows[at + i] : 0;
  } else if (rows.dtype == DType::kF32) {
    const uint4* vectors = static_cast<const uint4*>(rows.data) + at / 4;
    Unpack<float>(vectors[0], values);
    Unpack<float>(vectors[1], values + 4);
  } else if (rows.dtype == DType::kF16) {
    Unpack<__half>(static_cast<const uint4*>(rows.data)[at / kRunValues], values);
  } else {
    LoadRun<true>(rows, row, column, width, values);
  }
}

// Sums each of kCount values over the warp, and gives lane i the sum of values[i % kCount]. The
// lanes are added in the same tree for every kCount.
template <int kCount>
__device__ __forceinline__ float SumAcrossLanes(float (&values)[kCount]) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (step >= kCount) {
        values[i] += __shfl_xor_sync(kAllLanes, values[i], step);
      } else if (i < step) {
        const bool upper = (Lane() & step) != 0;
        const float given = upper ? values[i] : values[(i + step) % kCount];
        const float kept = upper ? values[(i + step) % kCount] : values[i];
        values[i] = kept + __shfl_xor_sync(kAllLanes, given, step);
      }
    }
  }
  return values[0];
}

template <bool kAlignedBf16, int kExperts, int kTokens>
__global__ void __launch_bounds__(kGateThreads, 2)
    GateKernel(const __grid_constant__ ProjectStage stage, int expert_blocks) {
  constexpr int kSums = kExperts * kTokens;
  __shared__ float warp_sums[kGateThreads / kWarpSize][kSums];
  const int first_expert = blockIdx.x % expert_blocks * kExperts;
  const int first_token = blockIdx.x / expert_blocks * kTokens;
  const int experts = stage.matrices.outputs;
  const int width = stage.matrices.inputs;
  AwaitPreviousKernel();

  float sums[kSums] = {};
#pragma unroll(kSums > 8 ? 1 : 4)
  for (int column = threadIdx.x * kRunValues; column < width; column += kGateThreads * kRunValues) {
    float weights[kExperts][kRunValues];
#pragma unroll
    for (int e = 0; e < kExperts; ++e) {
      LoadRun<kAlignedBf16>({stage.matrices.values, stage.matrices.dtype},
                            min(first_expert + e, experts - 1), column, width, weights[e]);
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float values[kRunValues];
      LoadRun<kAlignedBf16>({stage.source.values, stage.source.dtype},
                            min(first_token + t, stage.rows - 1), column, width, values);
#pragma unroll
      for (int i = 0; i < kExperts * kRunValues; ++i) {
        float& sum = sums[t * kExperts + i % kExperts];
        sum = fmaf(weights[i % kExperts][i / kExperts], values[i / kExperts], sum);
      }
    }
  }
  const float warp_sum = SumAcrossLanes(sums);
  if (Lane() < kSums) warp_sums[Warp()][Lane()] = warp_sum;
  __syncthreads();

  const int expert = first_expert + threadIdx.x % kExperts;
  const int token = first_token + threadIdx.x / kExperts;
  if (threadIdx.x >= kSums || expert >= experts || token >= stage.rows) return;
  float sum = 0;
#pragma unroll
  for (const auto& of_warp : warp_sums) sum += of_warp[threadIdx.x];
  sum += stage.Bias(0, expert, 0);
  static_cast<float*>(stage.target)[token * experts + expert] =
      stage.finish == Finish::kSigmoid ? Logistic(sum) : sum;
}

template <int kExperts, int kTokens>
void LaunchGate(const ProjectStage& stage, CudaQueue& queue) {
  const Matrices& gate = stage.matrices;
  const bool aligned_bf16 = gate.dtype == DType::kBF16 && stage.source.dtype == DType::kBF16 &&
                            AlignedTo16(int64_t{2} * gate.inputs, gate.values, stage.source.values);
  const int expert_blocks = CeilDiv(gate.outputs, kExperts);
  Launch(queue,
         aligned_bf16 ? GateKernel<true, kExperts, kTokens> : GateKernel<false, kExperts, kTokens>,
         {int64_t{expert_blocks} * CeilDiv(stage.rows, kTokens), kGateThreads}, stage,
         expert_blocks);
}

__global__ void ZeroWeightsKernel(const __grid_constant__ ZeroWeightsStage stage) {
  AwaitPreviousKernel();
  if (GridThread() < stage.tokens) stage.Sum(GridThread());
}

}  // namespace

void RunOnCuda(const GateStage& stage, CudaQueue& queue) {
  const ProjectStage& project = stage.project;
  if (project.rows > Forward::kMaxInvariantTokens) return RunOnCuda(project, queue);
  if (project.rows * project.matrices.outputs <= 2048) return LaunchGate<2, 2>(project, queue);
  LaunchGate<4, 8>(project, queue);
}

void RunOnCuda(const ZeroWeightsStage& stage, CudaQueue& queue) {
  Launch(queue, ZeroWeightsKernel, {CeilDiv<int64_t>(stage.tokens, 128), 128}, stage);
}

}  // namespace moed::internal
