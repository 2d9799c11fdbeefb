#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/forward/forward_stages.h"

namespace moed::internal {
namespace {

__global__ void MapIdsKernel(const __grid_constant__ MapIdsStage stage) {
  AwaitPreviousKernel();
  if (GridThread() < stage.slots) stage.Map(GridThread());
}

}  // namespace

void RunOnCuda(const MapIdsStage& stage, CudaQueue& queue) {
  Launch(queue, MapIdsKernel, {CeilDiv<int64_t>(stage.slots, 128), 128}, stage);
}

}  // namespace moed::internal
