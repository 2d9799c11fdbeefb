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
  using Stored = std::remove_cvref_t<decltype(*Format::Scales({}, 0, 0))>;
  static constexpr int kRows = Shape::kWarpOutputs / 8;
  static constexpr uint32_t kStageInputs = Shape::kSteps * kStepInputs;
  static constexpr uint32_t kBatchStages = 4;
  static constexpr int kBatchBytes =
      kBatchStages * kStageInputs / Format::kScaleInputs * sizeof(Stored);
  // A row's scales need not start at a word, so a batch has the words around its own.
  static constexpr int kWords = kBatchBytes / 4 + (sizeof(Stored) < 4 ? 1 : 0);
  static constexpr int kBatchPitch = 4 * kWords * Shape::kOutputs;
  static constexpr int kRowThreads = Shape::kThreads / Shape::kOutputs;
  static_assert(kBatchBytes % 4 == 0 && kBatchStages >= Shape::kStages - 1);

 public:
  using Staged = uint32_t[2][Shape::kOutputs][kWords];

  struct StageScales {
    // Of this lane's values in that step, in the warp's row 8 `row` + Lane() / 4.
    __device__ __forceinline__ uint32_t Of(int row, int step) const {
      const auto* scales = static_cast<const Stored*>(__cvta_shared_to_generic(rows[row] + offset));
      return Format::ScalePair(scales[step * kStepInputs / Format::kScaleInputs]);
    }

    const uint32_t (&rows)[kRows];
    uint32_t offset;
  };

  __device__ __forceinline__ TileScales(const ProjectStage& stage, const Tile& tile,
                                        Staged& staged) {
    const auto row_at = [&](int index) {
      return reinterpret_cast<const uint8_t*>(Format::Scales(
          stage.matrices, tile.expert, OutputAt<Shape::kOutputs>(stage, tile, index)));
    };
    const auto lead_of = [](const uint8_t* row) -> int {
      return sizeof(Stored) < 4 ? reinterpret_cast<uintptr_t>(row) % 4 : 0;
    };
    const uint8_t* copied = row_at(threadIdx.x / kRowThreads);
    const int start = 4 * FirstWord() - lead_of(copied);
    from_ = Kept(copied + start);
    bytes_ =
        Kept<int>(CeilDiv(stage.matrices.inputs, Format::kScaleInputs) * sizeof(Stored) - start);
    to_ = Kept(SharedAddress(&staged[0][threadIdx.x / kRowThreads][FirstWord()]));
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int index = Shape::WarpOutput() + 8 * row + Lane() / 4;
      const int own = Format::kInRuns ? QuadLane() * kRunInputs / Format::kScaleInputs : 0;
      own_[row] = Kept<uint32_t>(SharedAddress(staged[0][index]) + lead_of(row_at(index)) +
                                 own * sizeof(Stored));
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
    return {own_, stage / kBatchStages % 2 * kBatchPitch + first * uint32_t{sizeof(Stored)}};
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
