#include <algorithm>

#include "moed/kernels/core/cuda/launch.cuh"

namespace moed::internal {
namespace {

constexpr size_t kSharedBytesWithoutOptIn = 47 << 10;  // leaves room for a kernel's static share

int MajorCapability() { return DeviceAttribute(cudaDevAttrComputeCapabilityMajor); }

// A kernel is kept to fewer blocks by shared memory that it does not use.
size_t SharedBytes(const Grid& grid) {
  constexpr size_t kHopperKiB = 228;  // each block takes one more than it asks for
  if (grid.blocks_per_sm == 0 || MajorCapability() != 9) return grid.shared_bytes;
  return std::max(grid.shared_bytes, kHopperKiB / (grid.blocks_per_sm + 1) << 10);
}

cudaError_t TryLaunch(const CudaQueue& queue, const void* kernel, const Grid& grid,
                      void** arguments) {
  if (grid.blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  const size_t shared_bytes = RoundUp(SharedBytes(grid), 2) + (queue.signalled ? 1 : 0);
  if (shared_bytes > kSharedBytesWithoutOptIn) {
    // A kernel always gets the same value, so that threads cannot lower it under each other.
    const int most =
        grid.shared_bytes > kSharedBytesEverywhere ? MostSharedBytes() : kSharedBytesEverywhere;
    const cudaError_t error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most + 1);
    if (error != cudaSuccess) return error;
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = shared_bytes,
                                  .stream = queue.stream,
                                  .attrs = &overlap,
                                  .numAttrs = queue.overlap && MajorCapability() >= 9 ? 1U : 0U};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

__global__ void FillKernel(int32_t* words, int64_t count, int32_t value) {
  AwaitPreviousKernel();
  if (GridThread() < count) words[GridThread()] = value;
}

__global__ void FenceKernel() { AwaitPreviousKernel(); }

}  // namespace

int DeviceAttribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  if (cudaGetDevice(&device) == cudaSuccess) cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

int Multiprocessors() { return std::max(DeviceAttribute(cudaDevAttrMultiProcessorCount), 1); }

// It leaves room for the bit that AwaitPreviousKernel reads.
int MostSharedBytes() {
  return std::max(DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - 16,
                  kSharedBytesEverywhere);
}

void LaunchUntyped(CudaQueue& queue, const void* kernel, const Grid& grid, void** arguments) {
  if (grid.blocks == 0 || queue.error != nullptr) return;
  queue.signalled = queue.followed || grid.followed;
  if (const cudaError_t error = TryLaunch(queue, kernel, grid, arguments); error != cudaSuccess) {
    queue.error = cudaGetErrorString(error);
    cudaGetLastError();  // reported here, so it must not fail the caller's next check too
  }
  queue.overlap = true;
}

void RunOnCuda(const FenceStage& /*stage*/, CudaQueue& queue) {
  LaunchUntyped(queue, reinterpret_cast<const void*>(FenceKernel), {1, 1}, nullptr);
}

void Fill(CudaQueue& queue, void* words, int64_t count, int32_t value) {
  Launch(queue, FillKernel, {.blocks = CeilDiv(count, 256), .threads = 256, .followed = true},
         static_cast<int32_t*>(words), count, value);
}

}  // namespace moed::internal
