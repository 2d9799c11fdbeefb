// A 4-bit format is a decoder into the BF16 pairs that tensor cores take. Picking values apart
// would be most of the work, so a lane takes a run, which is a whole chunk of a row, and uses it up
// a word at a step. A format has:
//
//   kTerms                         how many BF16 values add up to a weight
//   kSumScale                      what the sums must be multiplied by
//   kGeneral                       whether it may have zero points, an order, and groups of a
//                                  number of runs that is no power of two
//   Read(stored)                   a run's Scale, as Decode takes it
//   Decode(word, step, scale, to)  fills to[kTerms] with the word's eight values
#pragma once

#include "moed/kernels/experts/weight_formats.cuh"

namespace moed::internal::nibbles {

constexpr int kRunSteps = 4;
constexpr int kRunInputs = 8 * kRunSteps;
constexpr int kSpanInputs = 4 * kRunInputs;  // a run for each lane of a quad

template <class Value>
__device__ __forceinline__ Value SharedAt(uint32_t address) {
  return *static_cast<const Value*>(__cvta_shared_to_generic(address));
}

// The bytes from `position` on, in a window of shared memory that wraps round.
struct WindowBytes {
  template <class Value>
  __device__ __forceinline__ Value At(int byte = 0) const {
    return SharedAt<Value>(window ^ ((position + byte) & mask));
  }

  uint32_t window;
  uint32_t mask;
  uint32_t position;
};

struct StoredScale {
  WindowBytes scale;
  WindowBytes zero_point;  // can be read even where it means nothing
  bool has_zero_point;
  DType dtype;
};

struct PlainFormat {
  static constexpr int kTerms = 1;
  static constexpr float kSumScale = kShiftedSumScale;
  static constexpr bool kGeneral = false;
};

// Of two values that BF16 can hold. Unlike Bf16Pair, it folds into a constant.
__device__ __forceinline__ uint32_t ExactPair(float low, float high) {
  return BitCast<uint32_t>(low) >> 16 | BitCast<uint32_t>(high);
}

}  // namespace moed::internal::nibbles
