// Results of the CUDA runtime as statuses, and owners for what it makes.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::server {

// `code` is for any error but a lack of memory.
inline absl::Status CheckCuda(cudaError_t error, std::string_view action,
                              absl::StatusCode code = absl::StatusCode::kInternal) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // or the thread's next launch would report it as its own
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted : code,
          absl::StrCat(std::string(action), ": ", cudaGetErrorString(error))};
}

template <auto kDestroy>
struct CudaDestroyer {
  void operator()(auto* handle) const {
    if (kDestroy(handle) != cudaSuccess) cudaGetLastError();
  }
};
template <class T, auto kDestroy>
using CudaOwned = std::unique_ptr<T, CudaDestroyer<kDestroy>>;

using OwnedStream = CudaOwned<CUstream_st, cudaStreamDestroy>;

inline absl::StatusOr<OwnedStream> NewOwnedStream() {
  cudaStream_t stream = nullptr;
  MOED_RETURN_IF_ERROR(
      CheckCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream"));
  return OwnedStream(stream);
}

inline absl::StatusOr<std::byte*> AllocateWithCuda(bool pinned, size_t bytes) {
  void* memory = nullptr;
  MOED_RETURN_IF_ERROR(CheckCuda(
      pinned ? cudaHostAlloc(&memory, bytes, cudaHostAllocMapped) : cudaMalloc(&memory, bytes),
      absl::StrCat("memory: allocating ", bytes, pinned ? " pinned bytes" : " bytes on the GPU")));
  return static_cast<std::byte*>(memory);
}

}  // namespace moed::server
