#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "moed/kernels/core/stage.h"

namespace moed::internal {

// The dynamic shared memory that a block can have on every supported GPU.
constexpr int kSharedBytesEverywhere = 98 << 10;

// Of the current device; 0 where there is none.
int DeviceAttribute(cudaDeviceAttr attribute);

// At least 1, since a device that cannot be asked must still get a launch, which then reports it.
int Multiprocessors();

// The dynamic shared memory that a block without any other can have on the current device.
int MostSharedBytes();

struct Grid {
  int64_t blocks = 1;
  int threads = 128;
  size_t shared_bytes = 0;
  int blocks_per_sm = 0;  // a limit for Hopper, at least 3; with 0, as many as fit
  bool followed = false;  // by another kernel of the same stage
};

// Every kernel calls this before it touches global memory. It waits until the stream's previous
// kernel is complete, and then lets the next one be scheduled. In the other order, whole chains of
// waiting kernels would pile up and crowd the running one onto a few SMs.
//
// A call's last kernel must not signal, since other libraries' kernels may read before they wait.
// The launch says which kind a kernel is by the last bit of its shared memory's size, which spares
// every kernel a parameter.
__device__ __forceinline__ void AwaitPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  uint32_t shared_bytes = 0;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared_bytes));
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (shared_bytes % 2 != 0) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Does nothing for an empty grid or after a failure.
void LaunchUntyped(CudaQueue& queue, const void* kernel, const Grid& grid, void** arguments);

template <class... Parameters>
void Launch(CudaQueue& queue, void (*kernel)(Parameters...), const Grid& grid,
            const std::type_identity_t<Parameters>&... arguments) {
  void* pointers[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  LaunchUntyped(queue, reinterpret_cast<const void*>(kernel), grid, pointers);
}

// A kernel, since a memset would stop its neighbours from overlapping their launches. Another
// kernel of the same stage should follow it.
void Fill(CudaQueue& queue, void* words, int64_t count, int32_t value);

__device__ __forceinline__ int64_t GridThread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

template <class... Pointers>
__host__ __device__ bool AlignedTo16(int64_t row_bytes, Pointers... pointers) {
  return ((static_cast<uintptr_t>(row_bytes) | ... | reinterpret_cast<uintptr_t>(pointers)) & 15) ==
         0;
}

}  // namespace moed::internal
