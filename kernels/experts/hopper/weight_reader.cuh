#pragma once

#include "moed/kernels/experts/hopper/pipeline.cuh"
#include "moed/kernels/experts/tile_loads.cuh"

namespace moed::internal::hopper {

// This thread's part of one row of its pair, in any stage.
template <class Shape>
class WeightReader {
 public:
  using Format = typename Shape::Format;

  WeightReader() = default;
  __device__ __forceinline__ WeightReader(const ProjectStage& stage, int slab, int half) {
    row_ = 2 * slab * kSlabPairs + OwnPair() / 8 * 16 + half * 8 + OwnPair() % 8;
    if constexpr (Shape::kTransposed) {
      row_ = stage.matrices.halves == 2 ? half * kSlabPairs + OwnPair() : 2 * OwnPair() + half;
    }
  }

  __device__ __forceinline__ void LoadScale(const uint8_t* staged) {
    if constexpr (Format::kScaled) {
      scale_ = reinterpret_cast<const uint32_t*>(staged)[row_];
      if constexpr (!Shape::kFp8Inputs) scale_ = Format::ScalePair(scale_);
    }
  }

  __device__ __forceinline__ float Fp8Scale() const { return __uint_as_float(scale_); }

  __device__ __forceinline__ Pairs Decode(const uint8_t* weights, int step) const {
    Pairs pairs;
    if constexpr (Shape::kTransposed) {
      const uint8_t* box = weights + row_ / kSlabPairs * (Shape::kWeightBytes / 2);
      const auto value = [&](int eight, int odd) -> uint32_t {
        return *reinterpret_cast<const uint16_t*>(
            box + eight * 8 * 128 + Swizzled<128>(2 * QuadLane() + odd, row_ % kSlabPairs * 2));
      };
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs.words[i] = __byte_perm(value(4 * step + i, 0), value(4 * step + i, 1), 0x5410);
    } else {
      const auto row = [&](uint32_t byte) {
        return weights + Swizzled<Shape::kRowBytes>(row_, byte);
      };
      Format::Decode(row, step, scale_, &pairs);
    }
    return pairs;
  }

 private:
  uint32_t row_ = 0;
  uint32_t scale_ = 0;
};

}  // namespace moed::internal::hopper
