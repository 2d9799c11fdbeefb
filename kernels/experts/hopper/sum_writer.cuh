#pragma once

#include <array>

#include "moed/kernels/experts/activation.h"
#include "moed/kernels/experts/hopper/pipeline.cuh"

namespace moed::internal::hopper {

// A thread's sums of each slab. Only those of the tile's rows are set.
template <class Shape>
using Sums = float[Shape::kSlabs][Shape::kMostInputRows / 2];

// Without a branch, which would end the stretch of code that the compiler schedules together.
template <class Stored>
__device__ __forceinline__ void StoreIf(bool wanted, Stored* to, Stored value) {
  if constexpr (sizeof(Stored) == 2) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(+wanted),
        "l"(to), "h"(BitCast<uint16_t>(value)));
  } else if constexpr (sizeof(Stored) == 4) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(+wanted),
        "l"(to), "r"(BitCast<uint32_t>(value)));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b64 [%1], %2; }" ::"r"(+wanted),
        "l"(to), "l"(BitCast<uint64_t>(value)));
  }
}

// Stores a thread's sums. The common cases are unrolled over registers, and the others are one loop
// over local memory.
template <class Shape>
class SumWriter {
 public:
  __device__ __forceinline__ SumWriter(const ProjectStage& stage, const PairTile& tile)
      : stage_(stage), tile_(tile), pair_(tile.first_pair + kSlabs * OwnPair()) {
    const Matrices& matrices = stage.matrices;
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const int64_t at =
          int64_t{tile.expert} * matrices.outputs + OutputOfPair(stage, pair_ + i / 2, i % 2);
      biases_[i] = matrices.bias && Exists() ? matrices.bias[at] : 0;
    }
  }

  __device__ __forceinline__ void Write(const Sums<Shape>& sums) const {
    if (!Exists()) return;
    const bool plain = PlanesOf(stage_) == 1 && !stage_.slot_weights;
    const bool narrow = stage_.target_dtype == DType::kBF16;
    if (plain && narrow && stage_.finish == Finish::kNone) {
      return WriteUnrolled(sums, [](const Values& v) {
        if constexpr (kSlabs == 1)
          return Bf16Pair(v[0], v[1]);
        else
          return uint2{Bf16Pair(v[0], v[1]), Bf16Pair(v[2], v[3])};
      });
    }
    if (plain && narrow && stage_.gated() &&
        stage_.options.activation <= ExpertActivation::kSwigluOai) {
      return WriteUnrolled(sums, [swiglu = Swiglu(stage_.options)](const Values& v) {
        if constexpr (kSlabs == 1)
          return __float2bfloat16(swiglu(v[0], v[1]));
        else
          return Bf16Pair(swiglu(v[0], v[1]), swiglu(v[2], v[3]));
      });
    }
    if constexpr (kSlabs == 1 && std::is_same_v<typename Shape::Format, Bf16Weights>) {
      if (plain && stage_.finish == Finish::kNone) {  // a gate's logits
        return WriteUnrolled(sums, [](const Values& v) { return float2{v[0], v[1]}; });
      }
    }
    Sums<Shape> local;
#pragma unroll
    for (int i = 0; i < kSlabs * kSums; ++i)
      local[i / kSums][i % kSums] = sums[i / kSums][i % kSums];
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; ++slab) WriteAny(slab, local[slab]);
  }

 private:
  static constexpr int kSlabs = Shape::kSlabs;
  static constexpr int kSums = Shape::kMostInputRows / 2;
  static constexpr float kSumScale = Shape::Format::kSumScale;
  using Values = std::array<float, 2 * kSlabs>;  // of one input row

  __device__ __forceinline__ bool Exists() const { return 2 * pair_ < stage_.matrices.outputs; }

  // A row's values become one store.
  template <class Combine>
  __device__ __forceinline__ void WriteUnrolled(const Sums<Shape>& sums, Combine combine) const {
    const uint32_t pitch = stage_.matrices.outputs / (2 * kSlabs);
    const int rows = tile_.rows - 2 * QuadLane();
    auto* to = static_cast<decltype(combine(Values()))*>(stage_.target) +
               int64_t{tile_.first_row + 2 * QuadLane()} * pitch + pair_ / kSlabs;
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const int row = i / 2 * 8 + i % 2;
      if (row % kRowUnit == 0 && row >= tile_.rows) break;
      Values values;
#pragma unroll
      for (int j = 0; j < 2 * kSlabs; ++j) {
        values[j] = fmaf(sums[j / 2][i / 2 * 4 + i % 2 + j % 2 * 2], kSumScale, biases_[j]);
      }
      StoreIf(row < rows, to, combine(values));
      to += i % 2 == 0 ? pitch : 7 * pitch;
    }
  }

  __device__ __forceinline__ void WriteAny(int slab, const float* sums) const {
    const int planes = PlanesOf(stage_);
    const int pair = pair_ + slab;
#pragma unroll 1
    for (int i = 0;; i += planes) {
      const int row = (i / 2 * 8 + 2 * QuadLane() + i % 2) >> (planes - 1);
      if (row >= tile_.rows) break;
      const float weight = kSumScale * stage_.InputWeight(tile_.first_row + row);
      float values[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* sum = sums + i / 2 * 4 + i % 2 + 2 * half;
        const float bias = slab == 0 ? biases_[half] : biases_[2 * (kSlabs - 1) + half];
        values[half] = fmaf(planes == 1 ? sum[0] : sum[0] + sum[1], weight, bias);
      }
      const int64_t start = int64_t{tile_.first_row + row} * stage_.width();
      if (stage_.gated()) {
        Store(start + pair, Finished(stage_, values[0], values[1]));
      } else {
        Store(start + 2 * pair, Finished(stage_, values[0], values[0]));
        Store(start + 2 * pair + 1, Finished(stage_, values[1], values[1]));
      }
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
  int pair_;  // in the first slab
  Values biases_;
};

}  // namespace moed::internal::hopper
