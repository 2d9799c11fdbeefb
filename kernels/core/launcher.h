#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "moed/kernels/core/context.h"
#include "moed/kernels/core/stage.h"
#include "moed/kernels/core/tensor.h"

namespace moed::internal {

// Runs an op's stages in order and carves their scratch. Without a context it only measures, so
// one code path gives both the workspace's size and its layout.
class Launcher {
 public:
  Launcher() = default;
  // `stages` is the number that a measuring pass counted.
  Launcher(const Context& context, int stages)
      : context_(&context),
        total_stages_(stages),
        queue_{context.stream, context.overlap_previous} {}

  template <class T>
  T* Scratch(int64_t count) {
    const size_t offset = used_;
    used_ += RoundUp(count * sizeof(T), kWorkspaceAlignment);
    if (context_ == nullptr) return nullptr;
    return reinterpret_cast<T*>(static_cast<std::byte*>(context_->workspace) + offset);
  }

  // Gives scratch to a tensor that a later stage needs and the caller did not ask for.
  void Require(Tensor& tensor, DType dtype, const Shape& shape) {
    if (tensor) return;
    tensor = Tensor(dtype, shape);
    tensor.data = Scratch<std::byte>(tensor.bytes());
  }

  // Does nothing after a failure, which status() then holds.
  template <class Stage>
  void Launch(const Stage& stage) {
    ++stages_;
    if (context_ == nullptr || !status_.ok()) return;
    if (context_->device == DeviceKind::kCpu) {
      RunOnCpu(stage, context_->threads);
      return;
    }
#if MOED_WITH_CUDA
    queue_.followed = stages_ < total_stages_ || context_->overlap_next;
    RunOnCuda(stage, queue_);
    if (!queue_.followed && queue_.signalled) RunOnCuda(FenceStage(), queue_);
    if (queue_.error != nullptr) FailLaunch(queue_.error);
#else
    FailLaunch("this build has no CUDA kernels");
#endif
  }

  StatusWord* status_word() const { return context_ == nullptr ? nullptr : context_->status; }
  size_t used() const { return used_; }
  int stages() const { return stages_; }
  const absl::Status& status() const { return status_; }

 private:
  void FailLaunch(const char* cause);

  const Context* context_ = nullptr;
  size_t used_ = 0;
  int stages_ = 0;
  int total_stages_ = 0;
  CudaQueue queue_;
  absl::Status status_;
};

}  // namespace moed::internal
