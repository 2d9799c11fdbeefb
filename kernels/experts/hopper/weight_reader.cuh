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
  __device__ __forceinline__ WeightReader(const ProjectStage& stage, const PairTile& tile, int slab,
                                          int half) {
    row_ = 2 * slab * kSlabPairs + OwnPair() / 8 * 16 + half * 8 + OwnPair() % 8;
    if constexpr (Shape::kTransposed) {
      row_ = stage.matrices.halves == 2 ? half * kSlabPairs + OwnPair() : 2 * OwnPair() + half;
    } else if constexpr (Format::kBits == 4) {
      const int pair =
          min(tile.first_pair + OwnPair() * Shape::kSlabs + slab, stage.matrices.outputs / 2 - 1);
      const auto* scales =
          Format::Scales(stage.matrices, tile.expert, OutputOfPair(stage, pair, half));
      scale_byte_ = reinterpret_cast<uintptr_t>(scales) % 4 + QuadLane();
    }
  }

  __device__ __forceinline__ void LoadScales(const uint8_t* staged, bool first) {
    if constexpr (Shape::kFp8Inputs) {
      scales_ = *reinterpret_cast<const uint32_t*>(staged + 8 * row_);
    } else if constexpr (Format::kBits == 8) {
      scales_ = Format::ScalePair(*reinterpret_cast<const uint32_t*>(staged + 8 * row_));
    } else if constexpr (Format::kBits == 4) {
      const uint2 words = *reinterpret_cast<const uint2*>(staged + 8 * row_);
      scales_ =
          Format::ScalePair(PickBytes(first ? words.x : last_word_, words.y, scale_byte_) & 0xFF);
      last_word_ = words.y;
    }
  }

  __device__ __forceinline__ float Fp8Scale() const { return __uint_as_float(scales_); }

  __device__ __forceinline__ Pairs Decode(const uint8_t* weights, int step) {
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
      if constexpr (Format::kInRuns) {
        static_assert(Shape::kSteps == kRunSteps);
        if (step == 0)
          run_ = BitCast<Pairs>(*reinterpret_cast<const uint4*>(row(QuadLane() * kChunkBytes)));
        pairs = Format::Decode(run_.words[step], scales_);
      } else {
        Format::Decode(row, step, scales_, &pairs);
      }
    }
    return pairs;
  }

 private:
  uint32_t row_ = 0;
  uint32_t scale_byte_ = 0;
  uint32_t scales_ = 0;
  uint32_t last_word_ = 0;
  Pairs run_ = {};
};

}  // namespace moed::internal::hopper
