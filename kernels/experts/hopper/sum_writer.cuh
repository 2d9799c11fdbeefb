#pragma once

#include "moed/kernels/experts/activation.h"
#include "moed/kernels/experts/hopper/pipeline.cuh"

namespace moed::internal::hopper {

// Without a branch, which would end the stretch of code that the compiler schedules together.
template <class Stored>
__device__ __forceinline__ void StoreIf(bool wanted, Stored* to, Stored value) {
  if constexpr (sizeof(Stored) == 2) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(+wanted),
        "l"(to), "h"(BitCast<uint16_t>(value)));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(+wanted),
        "l"(to), "r"(value));
  }
}

// Stores a thread's sums. The common cases are unrolled over registers, and the others are one loop
// over local memory.
template <class Format>
class SumWriter {
 public:
  __device__ __forceinline__ SumWriter(const ProjectStage& stage, const PairTile& tile)
      : stage_(stage), tile_(tile), pair_(tile.first_pair + OwnPair()) {
    const Matrices& matrices = stage.matrices;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t at = int64_t{tile.expert} * matrices.outputs + OutputOfPair(stage, pair_, half);
      biases_[half] = matrices.bias && Exists() ? matrices.bias[at] : 0;
    }
  }

  // True if it leaves the sums in `local`, for WriteAny.
  template <int kSums>
  __device__ __forceinline__ bool Write(const float (&sums)[kSums], float* local) const {
    if (!Exists()) return false;
    const bool common =
        stage_.target_dtype == DType::kBF16 && PlanesOf(stage_) == 1 && !stage_.slot_weights;
    const ExpertActivation activation = stage_.options.activation;
    if (common && stage_.finish == Finish::kNone) {
      WriteUnrolled<uint32_t>(sums, [](float a, float b) { return Bf16Pair(a, b); });
      return false;
    }
    if (common && stage_.gated() && activation <= ExpertActivation::kSwigluOai) {
      const Swiglu swiglu(stage_.options);
      WriteUnrolled<__nv_bfloat16>(
          sums, [&](float g, float u) { return __float2bfloat16(swiglu(g, u)); });
      return false;
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) local[i] = sums[i];
    return true;
  }

  __device__ __forceinline__ void WriteAny(const float* local) const {
    const int planes = PlanesOf(stage_);
#pragma unroll 1
    for (int i = 0;; i += planes) {
      const int row = (i / 2 * 8 + 2 * QuadLane() + i % 2) >> (planes - 1);
      if (row >= tile_.rows) break;
      const float weight = Format::kSumScale * stage_.InputWeight(tile_.first_row + row);
      float values[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* sum = local + i / 2 * 4 + i % 2 + 2 * half;
        values[half] = fmaf(planes == 1 ? sum[0] : sum[0] + sum[1], weight, biases_[half]);
      }
      const int64_t start = int64_t{tile_.first_row + row} * stage_.width();
      if (stage_.gated()) {
        Store(start + pair_, Finished(stage_, values[0], values[1]));
      } else {
        Store(start + 2 * pair_, Finished(stage_, values[0], values[0]));
        Store(start + 2 * pair_ + 1, Finished(stage_, values[1], values[1]));
      }
    }
  }

 private:
  __device__ __forceinline__ bool Exists() const { return 2 * pair_ < stage_.matrices.outputs; }

  // A pair of sums becomes one Stored.
  template <class Stored, int kSums, class Combine>
  __device__ __forceinline__ void WriteUnrolled(const float (&sums)[kSums], Combine combine) const {
    const uint32_t pairs = stage_.matrices.outputs / 2;
    const int rows = tile_.rows - 2 * QuadLane();
    Stored* to = static_cast<Stored*>(stage_.target) +
                 int64_t{tile_.first_row + 2 * QuadLane()} * pairs + pair_;
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const int row = i / 2 * 8 + i % 2;
      const Stored value =
          combine(fmaf(sums[i / 2 * 4 + i % 2], Format::kSumScale, biases_[0]),
                  fmaf(sums[i / 2 * 4 + i % 2 + 2], Format::kSumScale, biases_[1]));
      // All but the last 64 of the input rows that were multiplied are sure to exist.
      StoreIf(row < 2 * kSums - 64 || row < rows, to, value);
      to += i % 2 == 0 ? pairs : 7 * pairs;
    }
  }

  __device__ __forceinline__ void Store(int64_t at, float value) const {
    if (stage_.target_dtype == DType::kF32) {
      static_cast<float*>(stage_.target)[at] = value;
    } else {
      static_cast<__nv_bfloat16*>(stage_.target)[at] = __float2bfloat16(value);
    }
  }

  const ProjectStage& stage_;
  const PairTile& tile_;
  int pair_;
  float biases_[2];
};

}  // namespace moed::internal::hopper
