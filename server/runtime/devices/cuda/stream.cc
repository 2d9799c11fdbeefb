#include "moed/server/runtime/devices/cuda/stream.h"

#include <atomic>
#include <chrono>
#include <utility>

#include "moed/server/runtime/devices/cuda/calls.h"
#include "moed/server/runtime/devices/cuda/moves.h"

namespace moed::server {
namespace {

constexpr StatusWord kRunning = 1;  // no fault is encoded as this
// The host spins for the status this long. After that it asks the driver to wait, which also
// notices a lost GPU.
constexpr std::chrono::microseconds kLongestSpin(500);

class CudaGraph final : public Graph {
 public:
  explicit CudaGraph(cudaGraphExec_t executable) : executable_(executable) {}
  cudaGraphExec_t executable() const { return executable_.get(); }

 private:
  CudaOwned<CUgraphExec_st, cudaGraphExecDestroy> executable_;
};

// Each work's last kernel writes its status to pinned memory, which also says that it has ended.
class CudaStream final : public Stream {
 public:
  absl::Status Open() {
    MOED_ASSIGN_OR_RETURN(stream_, NewOwnedStream());
    MOED_ASSIGN_OR_RETURN(std::byte* const words, AllocateWithCuda(false, sizeof(StreamWords)));
    words_.reset(reinterpret_cast<StreamWords*>(words));
    MOED_ASSIGN_OR_RETURN(std::byte* const report, AllocateWithCuda(true, sizeof(StatusWord)));
    report_.reset(reinterpret_cast<StatusWord*>(report));
    return ClearWords();
  }

  absl::Status Launch(const Work& work) override {
    Report().store(kRunning);
    absl::Status status = Enqueue(work);
    ends_with_report_ = status.ok();
    // After a failed launch, the kernels that did start may have left a fault in the status, so it
    // is cleared here.
    if (!status.ok()) ClearWords().IgnoreError();
    return status;
  }

  absl::StatusOr<std::unique_ptr<Graph>> Capture(const Work& work) override {
    // The global mode would forbid other threads to allocate meanwhile.
    MOED_RETURN_IF_ERROR(CheckCuda(
        cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal), "capturing"));
    absl::Status status = Enqueue(work);
    cudaGraph_t recorded = nullptr;
    status.Update(CheckCuda(cudaStreamEndCapture(stream_.get(), &recorded), "capturing"));
    const CudaOwned<CUgraph_st, cudaGraphDestroy> graph(recorded);
    MOED_RETURN_IF_ERROR(status);
    cudaGraphExec_t executable = nullptr;
    MOED_RETURN_IF_ERROR(CheckCuda(cudaGraphInstantiateWithFlags(&executable, graph.get(), 0),
                                   "instantiating a graph"));
    return std::make_unique<CudaGraph>(executable);
  }

  absl::Status Replay(const Graph& graph) override {
    Report().store(kRunning);
    const cudaError_t error =
        cudaGraphLaunch(static_cast<const CudaGraph&>(graph).executable(), stream_.get());
    ends_with_report_ = error == cudaSuccess;
    return CheckCuda(error, "launching a graph");
  }

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    ends_with_report_ = false;
    return CheckCuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "copying");
  }

  absl::Status Wait() override {
    if (std::exchange(ends_with_report_, false) && SpinForReport()) return absl::OkStatus();
    return CheckCuda(cudaStreamSynchronize(stream_.get()), "waiting for the GPU");
  }

  StatusWord status_word() const override { return Report().load(); }

 private:
  std::atomic_ref<StatusWord> Report() const { return std::atomic_ref(*report_); }

  absl::Status ClearWords() {
    return CheckCuda(cudaMemsetAsync(words_.get(), 0, sizeof(StreamWords), stream_.get()),
                     "clearing the status");
  }

  absl::Status Enqueue(const Work& work) {
    // What precedes a call's first kernel is a copy or nothing, so there is no kernel to overlap.
    internal::CudaQueue queue{.stream = stream_.get(), .overlap = false, .followed = true};
    LaunchMoves(queue, {work.before.data(), work.before.size()});
    if (queue.error == nullptr) {
      MOED_RETURN_IF_ERROR(work.kernels({.device = DeviceKind::kCuda,
                                         .stream = stream_.get(),
                                         .overlap_previous = queue.overlap,
                                         .status = &words_->status,
                                         .overlap_next = true}));
    }
    queue.overlap = true;
    LaunchLastMoves(queue, {work.after.data(), work.after.size()}, words_.get(), report_.get());
    if (queue.error == nullptr) return absl::OkStatus();
    return absl::InternalError(absl::StrCat("CUDA launch failed: ", queue.error));
  }

  bool SpinForReport() const {
    const auto give_up = std::chrono::steady_clock::now() + kLongestSpin;
    while (Report().load(std::memory_order_acquire) == kRunning) {
      if (std::chrono::steady_clock::now() > give_up) return false;
    }
    return true;
  }

  CudaOwned<StreamWords, cudaFree> words_;
  CudaOwned<StatusWord, cudaFreeHost> report_;
  OwnedStream stream_;
  bool ends_with_report_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Stream>> NewCudaStream() {
  auto stream = std::make_unique<CudaStream>();
  MOED_RETURN_IF_ERROR(stream->Open());
  return stream;
}

}  // namespace moed::server
