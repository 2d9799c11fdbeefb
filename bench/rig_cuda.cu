#include <stdexcept>

#include "moed/bench/median.h"
#include "moed/bench/peaks.cuh"
#include "moed/bench/rig.h"
#include "moed/kernels/core/cuda/launch.cuh"

namespace moed::bench {
namespace {

void Check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// Owns the handle that `create` writes.
template <class T, class Create>
std::shared_ptr<T> Own(cudaError_t (*destroy)(T*), Create create) {
  T* handle = nullptr;
  Check(create(&handle));
  return {handle, destroy};
}

__global__ void CopyKernel(uint4* to, const uint4* from, int64_t vectors) {
  internal::AwaitPreviousKernel();
  if (internal::GridThread() < vectors) to[internal::GridThread()] = from[internal::GridThread()];
}

class CudaRig final : public Rig {
 public:
  CudaRig(int ordinal, bool overlap) : overlap_(overlap) {
    Check(cudaSetDevice(ordinal));
    Check(cudaGetDeviceProperties(&properties_, ordinal));
    stream_ = Own(cudaStreamDestroy, cudaStreamCreate);
    start_ = Own(cudaEventDestroy, [](cudaEvent_t* event) { return cudaEventCreate(event); });
    stop_ = Own(cudaEventDestroy, [](cudaEvent_t* event) { return cudaEventCreate(event); });
  }

  std::string Name() const override { return properties_.name; }

  Context context() override {
    return {.device = DeviceKind::kCuda,
            .stream = stream_.get(),
            .overlap_previous = overlap_,
            .overlap_next = overlap_};
  }

  Memory Allocate(size_t bytes) override {
    return std::static_pointer_cast<std::byte>(
        Own(cudaFree, [&](void** memory) { return cudaMalloc(memory, bytes); }));
  }

  void Transfer(void* to, const void* from, size_t bytes) override {
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()));
    Check(cudaStreamSynchronize(stream_.get()));
  }

  void LaunchCopy(void* to, const void* from, size_t bytes) override {
    internal::CudaQueue queue{stream_.get(), overlap_, overlap_};
    const int64_t vectors = CeilDiv(bytes, sizeof(uint4));
    internal::Launch(queue, CopyKernel, {CeilDiv(vectors, 256), 256}, static_cast<uint4*>(to),
                     static_cast<const uint4*>(from), vectors);
    if (queue.error != nullptr) throw std::runtime_error(queue.error);
  }

  void LaunchRead(const std::byte* from, size_t bytes) override {
    const size_t blocks = bytes / (sizeof(uint4) * kPeakThreads * kReadsPerThread);
    ReadKernel<<<blocks, kPeakThreads, 0, stream_.get()>>>(reinterpret_cast<const uint4*>(from),
                                                           nullptr);
    Check(cudaGetLastError());
  }

  double LaunchArithmetic() override {
    const int blocks = 8 * properties_.multiProcessorCount;
    ArithmeticKernel<<<blocks, kPeakThreads, 0, stream_.get()>>>(nullptr);
    Check(cudaGetLastError());
    return kArithmeticPerBlock * blocks;
  }

  double SecondsPerLaunch(int launches, const std::function<void(int)>& launch) override {
    cudaStream_t stream = stream_.get();
    Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    for (int i = 0; i < launches; ++i) launch(i);
    const auto graph = Own(cudaGraphDestroy,
                           [&](cudaGraph_t* made) { return cudaStreamEndCapture(stream, made); });
    const auto replayable = Own(cudaGraphExecDestroy, [&](cudaGraphExec_t* made) {
      return cudaGraphInstantiate(made, graph.get(), 0);
    });
    return MedianOf(15, [&] {
      Check(cudaEventRecord(start_.get(), stream));
      Check(cudaGraphLaunch(replayable.get(), stream));
      Check(cudaEventRecord(stop_.get(), stream));
      Check(cudaEventSynchronize(stop_.get()));
      float milliseconds = 0;
      Check(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()));
      return milliseconds * 1e-3 / launches;
    });
  }

 private:
  bool overlap_;
  cudaDeviceProp properties_{};
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<CUevent_st> start_;
  std::shared_ptr<CUevent_st> stop_;
};

}  // namespace

std::unique_ptr<Rig> MakeCudaRig(int ordinal, bool overlap) {
  return std::make_unique<CudaRig>(ordinal, overlap);
}

}  // namespace moed::bench
