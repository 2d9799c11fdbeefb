// Hopper's multiplications by a group of four warps: 64 weight rows times kRows input rows, added
// to kRows / 2 sums a thread. Sum 4 n + 2 half + i belongs to input row 8 n + 2 QuadLane() + i.
#pragma once

#include "moed/kernels/experts/tile_loads.cuh"

namespace moed::internal::hopper {

// Names swizzled rows of 128 bytes to a multiplication. Adding n moves it on by n chunks.
__device__ __forceinline__ uint64_t DescribeRows(uint32_t rows) {
  constexpr uint64_t kEightRowsApart = uint64_t{8 * 128 / kChunkBytes} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return rows % (256 << 10) / kChunkBytes | 1 << 16 | kEightRowsApart | kSwizzle128;
}

// An instruction names each of its registers, so each size is spelled out.
#define MOED_EIGHT(i)                                                           \
  "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3]), \
      "+f"(sums[(i) + 4]), "+f"(sums[(i) + 5]), "+f"(sums[(i) + 6]), "+f"(sums[(i) + 7])
#define MOED_SUMS_16 MOED_EIGHT(0)
#define MOED_SUMS_32 MOED_SUMS_16, MOED_EIGHT(8)
#define MOED_SUMS_48 MOED_SUMS_32, MOED_EIGHT(16)
#define MOED_SUMS_64 MOED_SUMS_48, MOED_EIGHT(24)
#define MOED_SUMS_80 MOED_SUMS_64, MOED_EIGHT(32)
#define MOED_SUMS_96 MOED_SUMS_80, MOED_EIGHT(40)
#define MOED_SUMS_112 MOED_SUMS_96, MOED_EIGHT(48)
#define MOED_SUMS_128 MOED_SUMS_112, MOED_EIGHT(56)
#define MOED_SUMS_144 MOED_SUMS_128, MOED_EIGHT(64)
#define MOED_SUMS_160 MOED_SUMS_144, MOED_EIGHT(72)
#define MOED_SUMS_176 MOED_SUMS_160, MOED_EIGHT(80)
#define MOED_SUMS_192 MOED_SUMS_176, MOED_EIGHT(88)
#define MOED_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define MOED_NAMES_32 MOED_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MOED_NAMES_48 MOED_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define MOED_NAMES_64 MOED_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define MOED_NAMES_80 MOED_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define MOED_NAMES_96 MOED_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define MOED_NAMES_112 MOED_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define MOED_NAMES_128 MOED_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define MOED_NAMES_144 MOED_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define MOED_NAMES_160 MOED_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define MOED_NAMES_176 MOED_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define MOED_NAMES_192 MOED_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"

template <int kRows>
struct Multiply;

// The letters are the numbers of the operands that follow the sums.
// clang-format off
#define MOED_MULTIPLY(rows, a, b, c, d, e)                                                        \
  template <>                                                                                     \
  struct Multiply<rows> {                                                                         \
    /* 16 BF16 values of each row, with the weights in registers. */                              \
    static __device__ __forceinline__ void StartDecoded(const Pairs& upper, const Pairs& lower,   \
                                                        int word, uint64_t inputs, float* sums) { \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32.bf16.bf16 {"                \
                   MOED_NAMES_##rows "}, {%" #a ", %" #b ", %" #c ", %" #d "}, %" #e              \
                   ", 1, 1, 1, 0;"                                                                \
                   : MOED_SUMS_##rows                                                             \
                   : "r"(upper.words[word]), "r"(lower.words[word]), "r"(upper.words[word + 1]),  \
                     "r"(lower.words[word + 1]), "l"(inputs));                                    \
    }                                                                                             \
    /* 32 bytes of each row, as BF16 or FP8. Unless it `adds`, it overwrites the sums. */         \
    template <int kBits>                                                                          \
    static __device__ __forceinline__ void StartStored(uint64_t weights, uint64_t inputs,         \
                                                       bool adds, float* sums) {                  \
      if constexpr (kBits == 16) {                                                                \
        asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %" #c ", 0;"                           \
                     "wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32.bf16.bf16 {"              \
                     MOED_NAMES_##rows "}, %" #a ", %" #b ", adds, 1, 1, 0, 0; }"                 \
                     : MOED_SUMS_##rows : "l"(weights), "l"(inputs), "r"(+adds));                 \
      } else {                                                                                    \
        asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %" #c ", 0;"                           \
                     "wgmma.mma_async.sync.aligned.m64n" #rows "k32.f32.e4m3.e4m3 {"              \
                     MOED_NAMES_##rows "}, %" #a ", %" #b ", adds, 1, 1; }"                       \
                     : MOED_SUMS_##rows : "l"(weights), "l"(inputs), "r"(+adds));                 \
      }                                                                                           \
    }                                                                                             \
  }
// clang-format on

// NOLINTBEGIN(bugprone-branch-clone): the check cannot tell one asm statement from another.
MOED_MULTIPLY(16, 8, 9, 10, 11, 12);
MOED_MULTIPLY(32, 16, 17, 18, 19, 20);
MOED_MULTIPLY(48, 24, 25, 26, 27, 28);
MOED_MULTIPLY(64, 32, 33, 34, 35, 36);
MOED_MULTIPLY(80, 40, 41, 42, 43, 44);
MOED_MULTIPLY(96, 48, 49, 50, 51, 52);
MOED_MULTIPLY(112, 56, 57, 58, 59, 60);
MOED_MULTIPLY(128, 64, 65, 66, 67, 68);
MOED_MULTIPLY(144, 72, 73, 74, 75, 76);
MOED_MULTIPLY(160, 80, 81, 82, 83, 84);
MOED_MULTIPLY(176, 88, 89, 90, 91, 92);
MOED_MULTIPLY(192, 96, 97, 98, 99, 100);
// NOLINTEND(bugprone-branch-clone)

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
