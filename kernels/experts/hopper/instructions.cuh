// Hopper's barriers in shared memory, and its tensor copies.
#pragma once

#include <cuda.h>

#include "moed/kernels/experts/tile_loads.cuh"

namespace moed::internal::hopper {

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
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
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
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Copies the box of a five-dimensional map that starts at `at`.
__device__ __forceinline__ void StartBoxCopy(void* to, const CUtensorMap& map, const int (&at)[5],
                                             Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, "
      "%3, %4, %5, %6}], [%7];" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "r"(SharedAddress(&done))
      : "memory");
}

}  // namespace moed::internal::hopper
