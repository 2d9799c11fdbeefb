#include "moed/tests/kernels/harness/device.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "moed/kernels/core/host_device.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/kernels/core/thread_pool.h"

#if MOED_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace moed::test {
namespace {

class CpuDevice : public Device {
 public:
  const char* Name(Mode mode) const override {
    return mode == Mode::kDirect ? "on one thread" : "with a pool";
  }

  char* Arena(size_t bytes) override {
    if (bytes > arena_.size() * sizeof(Block)) arena_.resize(CeilDiv(bytes, sizeof(Block)));
    return reinterpret_cast<char*>(arena_.data());
  }

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    std::memcpy(to, from, bytes);
    return absl::OkStatus();
  }

  absl::Status Execute(Mode mode, const Work& work) override {
    return work({.threads = mode == Mode::kDirect ? nullptr : &pool_});
  }

 private:
  struct alignas(256) Block {
    char bytes[256];
  };

  std::vector<Block> arena_;
  ThreadPool pool_{3};
};

#if MOED_WITH_CUDA

absl::Status Check(cudaError_t error) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::UnavailableError(std::string("CUDA: ") + cudaGetErrorString(error));
}

class CudaDevice : public Device {
 public:
  CudaDevice() {
    if (cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking) != cudaSuccess) {
      stream_ = nullptr;
    }
  }
  ~CudaDevice() override {
    if (!present()) return;
    cudaFree(arena_);
    cudaStreamDestroy(stream_);
  }

  bool present() const { return stream_ != nullptr; }

  const char* Name(Mode mode) const override {
    return mode == Mode::kDirect ? "eagerly" : "from a graph";
  }

  char* Arena(size_t bytes) override {
    if (bytes > capacity_) {
      cudaFree(arena_);
      capacity_ = std::max(bytes, size_t{128} << 20);
      if (cudaMalloc(&arena_, capacity_) != cudaSuccess) {
        cudaGetLastError();
        arena_ = nullptr;
        capacity_ = 0;
      }
    }
    return static_cast<char*>(arena_);
  }

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    MOED_RETURN_IF_ERROR(Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_)));
    return Check(cudaStreamSynchronize(stream_));
  }

  absl::Status Execute(Mode mode, const Work& work) override {
    const Context context{.device = DeviceKind::kCuda, .stream = stream_};
    MOED_RETURN_IF_ERROR(mode == Mode::kDirect ? work(context) : Replay(work, context));
    return Check(cudaStreamSynchronize(stream_));
  }

 private:
  // A capture in global mode fails if the work allocates or synchronises.
  absl::Status Replay(const Work& work, const Context& context) {
    MOED_RETURN_IF_ERROR(Check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal)));
    absl::Status status = work(context);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    status.Update(Check(cudaStreamEndCapture(stream_, &graph)));
    if (status.ok()) status = Check(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    if (status.ok()) status = Check(cudaGraphLaunch(executable, stream_));
    status.Update(Check(cudaStreamSynchronize(stream_)));
    if (executable != nullptr) cudaGraphExecDestroy(executable);
    if (graph != nullptr) cudaGraphDestroy(graph);
    return status;
  }

  cudaStream_t stream_ = nullptr;
  void* arena_ = nullptr;
  size_t capacity_ = 0;
};

#endif

}  // namespace

Device* FindDevice(DeviceKind kind) {
  if (kind == DeviceKind::kCpu) {
    static CpuDevice cpu;
    return &cpu;
  }
#if MOED_WITH_CUDA
  static CudaDevice cuda;
  if (cuda.present()) return &cuda;
#endif
  return nullptr;
}

bool HasHopperGpu() {
  int major = 0;
#if MOED_WITH_CUDA
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
#endif
  return major == 9;
}

}  // namespace moed::test
