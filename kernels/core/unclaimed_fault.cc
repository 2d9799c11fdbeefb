#include "moed/kernels/core/unclaimed_fault.h"

#include <atomic>
#include <mutex>

#include "absl/strings/str_cat.h"

#if MOED_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace moed::internal {
namespace {

std::atomic<StatusWord*> unclaimed_word;

absl::StatusOr<StatusWord*> AllocateMappedWord() {
#if MOED_WITH_CUDA
  // A process's first call may be inside a capture, which forbids this in any other mode.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  void* word = nullptr;
  const cudaError_t error =
      cudaHostAlloc(&word, sizeof(StatusWord), cudaHostAllocPortable | cudaHostAllocMapped);
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (error == cudaSuccess) return new (word) StatusWord(0);
  cudaGetLastError();
  return absl::UnavailableError(absl::StrCat("CUDA launch failed: ", cudaGetErrorString(error)));
#else
  return absl::UnavailableError("CUDA launch failed: this build has no CUDA kernels");
#endif
}

}  // namespace

absl::StatusOr<StatusWord*> UnclaimedFaultWord() {
  if (StatusWord* word = unclaimed_word) return word;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (StatusWord* word = unclaimed_word) return word;
  absl::StatusOr<StatusWord*> word = AllocateMappedWord();
  if (word.ok()) unclaimed_word = *word;
  return word;
}

StatusWord TakeUnclaimedFault() {
  StatusWord* word = unclaimed_word;
  if (word == nullptr || std::atomic_ref(*word).load() == 0) return 0;
  return std::atomic_ref(*word).exchange(0);
}

}  // namespace moed::internal
