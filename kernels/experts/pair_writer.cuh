// Stores sums straight from registers. A pair of weight rows is the g and u of one column, or else
// two neighbouring columns, and a thread has both sums of one pair or of two neighbouring ones.
#pragma once

#include <array>

#include "moed/kernels/experts/activation.h"
#include "moed/kernels/experts/tile.cuh"

namespace moed::internal {

// The matrix row that is the first (0) or the second (1) of a pair.
__host__ __device__ __forceinline__ int OutputOfPair(const ProjectStage& stage, int pair,
                                                     int half) {
  return stage.matrices.halves == 2 ? half * (stage.matrices.outputs / 2) + pair : 2 * pair + half;
}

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

// The common cases are unrolled over registers, and the others are one loop over local memory.
template <class Format, int kPairs, int kMostInputRows>
class PairWriter {
 public:
  // Sum 4 n + 2 half + i of a pair belongs to input row 8 n + 2 QuadLane() + i. Only those of the
  // group's rows need be set.
  using Sums = float[kPairs][kMostInputRows / 2];

  // The loads start here and are first used in Write, so that the multiplying hides their latency.
  __device__ __forceinline__ PairWriter(const ProjectStage& stage, const RowGroup& group,
                                        int first_pair)
      : stage_(stage), group_(group), pair_(first_pair) {
    const Matrices& matrices = stage.matrices;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      row_scales_[i] = 1;
      biases_[i] = 0;
    }
    if (matrices.row_scales == nullptr && !matrices.bias) return;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const int64_t row = int64_t{group.expert} * matrices.outputs +
                          min(OutputOfPair(stage, pair_ + i / 2, i % 2), matrices.outputs - 1);
      if (matrices.row_scales != nullptr) row_scales_[i] = matrices.row_scales[row];
      if (matrices.bias.dtype == DType::kF32) {
        biases_[i] = static_cast<const uint32_t*>(matrices.bias.data)[row];
      } else if (matrices.bias) {
        biases_[i] = static_cast<const uint16_t*>(matrices.bias.data)[row];
      }
    }
  }

  __device__ __forceinline__ void Write(const Sums& sums) const {
    if (2 * pair_ >= stage_.matrices.outputs) return;
    const bool plain = PlanesOf(stage_) == 1 && !stage_.slot_weights &&
                       stage_.matrices.outputs % (2 * kPairs) == 0;
    const bool narrow = stage_.target_dtype == DType::kBF16;
    if (plain && narrow && stage_.finish == Finish::kNone) {
      return WriteUnrolled(sums, [](const Values& v) {
        if constexpr (kPairs == 1)
          return Bf16Pair(v[0], v[1]);
        else
          return uint2{Bf16Pair(v[0], v[1]), Bf16Pair(v[2], v[3])};
      });
    }
    if (plain && narrow && stage_.gated() &&
        stage_.options.activation <= ExpertActivation::kSwigluOai) {
      return WriteUnrolled(sums, [swiglu = Swiglu(stage_.options)](const Values& v) {
        if constexpr (kPairs == 1)
          return __float2bfloat16(swiglu(v[0], v[1]));
        else
          return Bf16Pair(swiglu(v[0], v[1]), swiglu(v[2], v[3]));
      });
    }
    if constexpr (kPairs == 1 && std::is_same_v<Format, Bf16Weights>) {
      if (plain && stage_.finish == Finish::kNone) {  // a gate's logits
        return WriteUnrolled(sums, [](const Values& v) { return float2{v[0], v[1]}; });
      }
    }
    alignas(16) Sums local;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (i % 8 == 0 && 2 * i >= group_.rows * PlanesOf(stage_)) break;
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) local[pair][i] = sums[pair][i];
    }
#pragma unroll 1
    for (int pair = 0; pair < kPairs; ++pair) WriteAny(pair, local[pair]);
  }

 private:
  static constexpr int kSums = kMostInputRows / 2;
  using Values = std::array<float, 2 * kPairs>;  // of one input row

  __device__ __forceinline__ float Bias(int i) const {
    return FloatFromBits(biases_[i], stage_.matrices.bias.dtype);
  }

  // A row's values become one store.
  template <class Combine>
  __device__ __forceinline__ void WriteUnrolled(const Sums& sums, Combine combine) const {
    const uint32_t pitch = stage_.matrices.outputs / (2U * kPairs);
    const int rows = group_.rows - 2 * QuadLane();
    auto* to = static_cast<decltype(combine(Values()))*>(stage_.target) +
               int64_t{group_.first_row + 2 * QuadLane()} * pitch + pair_ / kPairs;
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const int row = i / 2 * 8 + i % 2;
      if ((row == 8 || row % kRowUnit == 0) && row >= group_.rows) break;
      Values values;
#pragma unroll
      for (int j = 0; j < 2 * kPairs; ++j) {
        values[j] = fmaf(sums[j / 2][i / 2 * 4 + i % 2 + j % 2 * 2],
                         Format::kSumScale * row_scales_[j], Bias(j));
      }
      StoreIf(row < rows, to, combine(values));
      to += i % 2 == 0 ? pitch : 7 * pitch;
    }
  }

  __device__ __forceinline__ void WriteAny(int own, const float* sums) const {
    constexpr int kLast = 2 * (kPairs - 1);
    const int planes = PlanesOf(stage_);
    const int column = stage_.gated() ? pair_ + own : 2 * (pair_ + own);
    if (column >= stage_.width()) return;
#pragma unroll 1
    for (int i = 0;; i += planes) {
      const int row = (i / 2 * 8 + 2 * QuadLane() + i % 2) >> (planes - 1);
      if (row >= group_.rows) break;
      const float weight = Format::kSumScale * stage_.InputWeight(group_.first_row + row);
      float values[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* sum = sums + i / 2 * 4 + i % 2 + 2 * half;
        const float bias = own == 0 ? Bias(half) : Bias(kLast + half);
        const float scale = own == 0 ? row_scales_[half] : row_scales_[kLast + half];
        values[half] = fmaf(planes == 1 ? sum[0] : sum[0] + sum[1], weight * scale, bias);
      }
      const int64_t at = int64_t{group_.first_row + row} * stage_.width() + column;
      Store(at, Finished(stage_, values[0], stage_.gated() ? values[1] : values[0]));
      if (!stage_.gated() && column + 1 < stage_.width()) {
        Store(at + 1, Finished(stage_, values[1], values[1]));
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
  const RowGroup& group_;
  int pair_;
  Values row_scales_;
  std::array<uint32_t, 2 * kPairs> biases_;  // as they are stored
};

}  // namespace moed::internal
