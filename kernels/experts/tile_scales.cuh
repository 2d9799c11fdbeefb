// Brings a tile's scales into shared memory with the stages that use them. An ordinary load would
// return only after the copies before it, and so leave a single stage in flight.
#pragma once

#include "moed/kernels/experts/tile_loads.cuh"

namespace moed::internal {

// A stage's own scales are a few bytes of each row, and would ask as much of the L2 cache as its
// weights do. So they come in batches of several stages, of which two fit.
template <class Shape, bool kScaled = Shape::Format::kScaled>
class TileScales {
  using Format = typename Shape::Format;
  static constexpr int kRows = Shape::kWarpOutputs / 8;
  static constexpr uint32_t kStageInputs = Shape::kSteps * kStepInputs;
  static constexpr uint32_t kBatchStages = 4;
  static constexpr int kWords = kBatchStages * kStageInputs / Format::kScaleInputs;
  static constexpr int kBatchBytes = 4 * kWords;
  static constexpr int kBatchPitch = kBatchBytes * Shape::kOutputs;
  static constexpr int kRowThreads = Shape::kThreads / Shape::kOutputs;
  static_assert(kWords > 0 && kBatchStages >= Shape::kStages - 1);

 public:
  using Staged = uint32_t[2][Shape::kOutputs][kWords];

  struct StageScales {
    // Of this lane's values in that step, in the warp's row 8 `row` + Lane() / 4.
    __device__ __forceinline__ uint32_t Of(int row, int step) const {
      const auto* scales =
          static_cast<const uint32_t*>(__cvta_shared_to_generic(rows[row] + offset));
      return Format::ScalePair(scales[step * kStepInputs / Format::kScaleInputs]);
    }

    const uint32_t (&rows)[kRows];
    uint32_t offset;
  };

  __device__ __forceinline__ TileScales(const ProjectStage& stage, const Tile& tile,
                                        Staged& staged) {
    const int output = OutputAt<Shape::kOutputs>(stage, tile, threadIdx.x / kRowThreads);
    from_ = Kept(reinterpret_cast<const uint8_t*>(
        Format::Scales(stage.matrices, tile.expert, output) + FirstWord()));
    bytes_ = Kept(4 * (CeilDiv(stage.matrices.inputs, Format::kScaleInputs) - FirstWord()));
    to_ = Kept(SharedAddress(&staged[0][threadIdx.x / kRowThreads][FirstWord()]));
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      own_[row] = Kept(SharedAddress(staged[0][Shape::WarpOutput() + 8 * row + Lane() / 4]));
    }
  }

  __device__ __forceinline__ void Start(uint32_t stage) const {
    if (stage % kBatchStages != 0) return;
    const int batch = stage / kBatchStages;
#pragma unroll
    for (int word = 0; word < kWords; word += kRowThreads) {
      if (word + kRowThreads > kWords && word + FirstWord() >= kWords) break;
      const int at = batch * kBatchBytes + 4 * word;
      StartWordCopy(to_ + (batch & 1) * kBatchPitch + 4 * word, from_ + at, bytes_ - at);
    }
  }

  __device__ __forceinline__ StageScales OfStage(uint32_t stage) const {
    const uint32_t first = stage % kBatchStages * kStageInputs / Format::kScaleInputs;
    return {own_, stage / kBatchStages % 2 * kBatchPitch + 4 * first};
  }

 private:
  static __device__ __forceinline__ int FirstWord() { return threadIdx.x % kRowThreads; }

  // These three are for the row that the thread copies.
  const uint8_t* from_;
  int bytes_;
  uint32_t to_;
  uint32_t own_[kRows];
};

template <class Shape>
struct TileScales<Shape, false> {
  struct Staged {};
  struct StageScales {
    __device__ __forceinline__ uint32_t Of(int /*row*/, int /*step*/) const { return 0; }
  };

  __device__ __forceinline__ TileScales(const ProjectStage& /*stage*/, const Tile& /*tile*/,
                                        Staged& /*staged*/) {}
  __device__ __forceinline__ void Start(uint32_t /*stage*/) const {}
  __device__ __forceinline__ StageScales OfStage(uint32_t /*stage*/) const { return {}; }
};

}  // namespace moed::internal
