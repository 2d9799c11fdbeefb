// The GPU's best at reading memory and at arithmetic. Each kernel's result goes to a pointer that
// is null, which the compiler cannot know.
#pragma once

#include <cstdint>

namespace moed::bench {

constexpr int kPeakThreads = 256;
constexpr int kReadsPerThread = 8;

static __global__ void ReadKernel(const uint4* from, uint32_t* result) {
  from += int64_t{blockIdx.x} * kPeakThreads * kReadsPerThread + threadIdx.x;
  uint32_t seen = 0;
#pragma unroll
  for (int i = 0; i < kReadsPerThread; ++i) {
    const uint4 words = from[i * kPeakThreads];
    seen ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  if (seen + reinterpret_cast<uintptr_t>(result) == UINT64_MAX) *result = seen;
}

// In each round, a warp multiplies 16 by 16 values by 16 by 64.
constexpr int kArithmeticRounds = 4096;
constexpr double kArithmeticPerBlock = 2.0 * 16 * 16 * 64 * kArithmeticRounds * kPeakThreads / 32;

#define MOED_EIGHT_SUMS(i)                                                      \
  "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3]), \
      "+f"(sums[(i) + 4]), "+f"(sums[(i) + 5]), "+f"(sums[(i) + 6]), "+f"(sums[(i) + 7])

// Hopper's tensor cores reach their rate only through the instructions for groups of warps.
static __global__ void ArithmeticKernel(float* result) {
  float sums[32] = {};
  const uint32_t pair = 0x3C003C00 + threadIdx.x;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ alignas(128) uint32_t matrix[512];
  matrix[threadIdx.x] = matrix[threadIdx.x + kPeakThreads] = pair;
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  // Its 8 by 8 parts lie 128 and 256 bytes apart.
  const uint64_t descriptor = __cvta_generic_to_shared(matrix) / 16 | 8 << 16 | uint64_t{16} << 32;
  for (int done = 0; done < kArithmeticRounds; done += 32) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int round = 0; round < 32; ++round) {
      asm volatile(
          "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, "
          "%8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, "
          "%26, %27, %28, %29, %30, %31}, {%32, %32, %32, %32}, %33, 1, 1, 1, 0;"
          : MOED_EIGHT_SUMS(0), MOED_EIGHT_SUMS(8), MOED_EIGHT_SUMS(16), MOED_EIGHT_SUMS(24)
          : "r"(pair), "l"(descriptor));
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  }
#else
  for (int round = 0; round < kArithmeticRounds; ++round) {
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %4, %4, %4}, "
          "{%5, %5}, {%0, %1, %2, %3};"
          : "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
          : "r"(pair), "r"(pair + i));
    }
  }
#endif
  if (result == nullptr) return;
#pragma unroll
  for (int i = 0; i < 32; ++i) result[i] = sums[i];
}

#undef MOED_EIGHT_SUMS

}  // namespace moed::bench
