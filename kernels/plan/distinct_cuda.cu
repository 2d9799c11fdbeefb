// A block takes a token, and finds in shared memory the first slot that names each expert.
#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/plan/plan_stages.h"

namespace moed::internal {
namespace {

__global__ void DistinctKernel(const __grid_constant__ DistinctStage stage) {
  extern __shared__ int first_slots[];
  for (int e = threadIdx.x; e < stage.experts; e += blockDim.x) first_slots[e] = INT32_MAX;
  __syncthreads();
  AwaitPreviousKernel();
  const int slots = stage.choices.slots_per_token;
  const int start = blockIdx.x * slots;
  for (int k = threadIdx.x; k < slots; k += blockDim.x) {
    const int expert = stage.choices.Expert(start + k, stage.experts);
    if (expert >= 0) atomicMin(first_slots + expert, k);
  }
  __syncthreads();
  for (int k = threadIdx.x; k < slots; k += blockDim.x) {
    const int expert = stage.choices.Expert(start + k, stage.experts);
    stage.ids[start + k] = expert >= 0 && first_slots[expert] == k ? expert : -1;
  }
}

}  // namespace

void RunOnCuda(const DistinctStage& stage, CudaQueue& queue) {
  Launch(queue, DistinctKernel, {stage.tokens, 128, stage.experts * sizeof(int)}, stage);
}

}  // namespace moed::internal
