// Hopper's barriers in shared memory, tensor copies, and multiplications by a group of four warps.
#pragma once

#include <cuda.h>

#include "moed/kernels/experts/weight_formats.cuh"

namespace moed::internal::hopper {

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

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

// Names swizzled rows of 128 bytes to a multiplication. Adding n moves it on by n chunks.
__device__ __forceinline__ uint64_t DescribeRows(const void* rows) {
  constexpr uint64_t kEightRowsApart = uint64_t{8 * 128 / kChunkBytes} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return SharedAddress(rows) % (256 << 10) / kChunkBytes | 1 << 16 | kEightRowsApart | kSwizzle128;
}

#define MOED_SUMS(i)                                                            \
  "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3]), \
      "+f"(sums[(i) + 4]), "+f"(sums[(i) + 5]), "+f"(sums[(i) + 6]), "+f"(sums[(i) + 7])
#define MOED_OPERANDS                                                         \
  "r"(upper.words[word]), "r"(lower.words[word]), "r"(upper.words[word + 1]), \
      "r"(lower.words[word + 1]), "l"(inputs)

// Starts to add 64 by 16 weights, in registers, times kRows input rows to kRows / 2 sums a thread.
template <int kRows>
__device__ __forceinline__ void StartMultiply(const Pairs& upper, const Pairs& lower, int word,
                                              uint64_t inputs, float* sums) {
  if constexpr (kRows == 16) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7}, "
        "{%8, %9, %10, %11}, %12, 1, 1, 1, 0;"
        : MOED_SUMS(0)
        : MOED_OPERANDS);
  } else if constexpr (kRows == 32) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, "
        "%9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
        : MOED_SUMS(0), MOED_SUMS(8)
        : MOED_OPERANDS);
  } else {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, "
        "%9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, "
        "%27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
        : MOED_SUMS(0), MOED_SUMS(8), MOED_SUMS(16), MOED_SUMS(24)
        : MOED_OPERANDS);
    if constexpr (kRows > 64)
      StartMultiply<kRows - 64>(upper, lower, word, inputs + 64 * 128 / kChunkBytes, sums + 32);
  }
}

#undef MOED_SUMS
#undef MOED_OPERANDS

__device__ __forceinline__ void BeginMultiplies() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void CommitMultiplies() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all commits but the last kPending.
template <int kPending>
__device__ __forceinline__ void AwaitMultiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving its own uses of a register across this point.
__device__ __forceinline__ void Pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void Pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

}  // namespace moed::internal::hopper
