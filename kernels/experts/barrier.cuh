// Barriers in shared memory, for a ring of stages that some warps fill and others empty.
#pragma once

#include "moed/kernels/experts/tile_loads.cuh"

namespace moed::internal {

// A phase ends when `arrivals` threads have arrived and the bytes that they announced have too.
class Barrier {
 public:
  __device__ __forceinline__ void Initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(this)), "r"(arrivals)
                 : "memory");
  }
  __device__ __forceinline__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(this)) : "memory");
  }
  // One lane arrives for the reads of all.
  __device__ __forceinline__ void ArriveForWarp() {
    __syncwarp();
    if (Lane() == 0) Arrive();
  }
  __device__ __forceinline__ void ArriveAndExpect(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(this)),
        "r"(bytes)
        : "memory");
  }
  // Arrives once this thread's cp.async copies so far are complete.
  __device__ __forceinline__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(SharedAddress(this))
                 : "memory");
  }
  // Waits for the end of the latest phase with this parity. At first, that of parity 1 has ended.
  __device__ __forceinline__ void Await(uint32_t parity) {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
#if __CUDA_ARCH__ >= 900
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
#else
        "again: mbarrier.test_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended nanosleep.u32 20;\n"
#endif
        "@!ended bra again;\n"
        "}" ::"r"(SharedAddress(this)),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// Orders ordinary accesses to shared memory before those of tensor copies and multiplications.
__device__ __forceinline__ void FenceAsyncUnits() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// A place in a ring.
struct Cursor {
  __device__ __forceinline__ void Advance(int stages) {
    if (++slot < stages) return;
    slot = 0;
    parity ^= 1;
  }

  // `steps` is at most `stages`.
  __device__ __forceinline__ Cursor Earlier(int steps, int stages) const {
    return slot >= steps ? Cursor{slot - steps, parity} : Cursor{slot - steps + stages, parity ^ 1};
  }

  int slot = 0;
  uint32_t parity = 0;
};

}  // namespace moed::internal
