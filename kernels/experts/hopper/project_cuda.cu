// The grouped GEMM on Hopper. Blocks stay on their SMs and take tiles in turn, with four warps that
// load and eight that multiply. Unless the inputs are quantized, a sum takes its terms in the same
// order as in the general kernel.
#include <algorithm>
#include <array>

#include "moed/kernels/experts/hopper/loader.cuh"
#include "moed/kernels/experts/hopper/multiplier.cuh"
#include "moed/kernels/experts/hopper/narrow_inputs.cuh"
#include "moed/kernels/experts/hopper/project.h"

namespace moed::internal {
namespace hopper {
namespace {

constexpr int kThreads = kLoaders + kMultiplierWarps * kWarpSize;

template <class Shape>
__global__ void __launch_bounds__(kThreads, Shape::kBlocksPerSm)
    ProjectKernel(const __grid_constant__ Call call) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t stages[];
  auto& ring = *reinterpret_cast<Ring*>(stages + Shape::kRingOffset);
  if (threadIdx.x < kMostStages) {
    ring.full[threadIdx.x].Initialize(kLoaders + 1);
    ring.empty[threadIdx.x].Initialize(kMultiplierWarps);
    FenceAsyncUnits();
  } else if (threadIdx.x - kWarpSize < Shape::kSlabs) {
    PrefetchMap(call.slabs[threadIdx.x - kWarpSize]);
  }
  __syncthreads();
  // The shuffle tells the compiler that a warp does not diverge here.
  if (FromLane(threadIdx.x, 0) < kLoaders) {
    if constexpr (Shape::kBlocksPerSm == 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    LoadTiles<Shape>(call, stages, ring);
  } else {
    if constexpr (Shape::kBlocksPerSm == 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    MultiplyTiles<Shape>(call, stages, ring);
  }
#endif
}

// The axes are a row's bytes, eight of the slab's pairs, a pair's two rows, runs of eight pairs,
// and the experts. For transposed matrices they are a row's bytes, the inputs, two of size one, and
// the experts.
template <class Shape>
bool MapSlab(const Matrices& matrices, int slab, CUtensorMap& map) {
  const cuuint64_t experts = matrices.experts;
  const cuuint64_t outputs = matrices.outputs;
  const cuuint64_t inputs = matrices.inputs;
  const cuuint64_t row = inputs * Shape::Format::kBits / 8;
  const bool halves = matrices.halves == 2;
  const cuuint64_t pair = halves ? row : 2 * row;
  std::array<cuuint64_t, 5> sizes = {row, 8, 2, outputs / (16 * Shape::kSlabs), experts};
  std::array<cuuint64_t, 4> strides = {Shape::kSlabs * pair, halves ? outputs / 2 * row : row,
                                       8 * Shape::kSlabs * pair, outputs * row};
  std::array<cuuint32_t, 5> box = {Shape::kRowBytes, 8, 2, kSlabPairs / 8, 1};
  if constexpr (Shape::kTransposed) {
    sizes = {2 * outputs, inputs, 1, 1, experts};
    strides = {2 * outputs, outputs * row, outputs * row, outputs * row};
    box = {2 * kSlabPairs, Shape::kInputs, 1, 1, 1};
  }
  return MapBytes(static_cast<const std::byte*>(matrices.values) + slab * pair, sizes, strides, box,
                  map);
}

// The most input rows in tiles of `pairs` that still give each SM a tile.
int64_t FillingInputRows(const ProjectStage& stage, int pairs) {
  return int64_t{stage.rows} * PlanesOf(stage) * CeilDiv(stage.matrices.outputs / 2, pairs) /
         Multiprocessors();
}

// A tile multiplies only the rows that it has, so room for more costs just stages of the ring. But
// with few tiles, smaller ones keep more SMs busy.
int64_t WantedInputRows(const ProjectStage& stage, int pairs) {
  return RoundUp(std::min(2 * MeanInputRows(stage) + 12, FillingInputRows(stage, pairs) + 1),
                 kRowUnit);
}

template <class Shape>
bool TryProject(const ProjectStage& stage, CudaQueue& queue) {
  const Matrices& matrices = stage.matrices;
  if (!AlignedTo16(int64_t{matrices.inputs} * Shape::Format::kBits / 8, matrices.values))
    return false;
  const int column_tiles = CeilDiv(matrices.outputs / 2, Shape::kPairs);
  const int input_rows =
      std::min<int64_t>(WantedInputRows(stage, Shape::kPairs), Shape::kMostInputRows);
  const int group_rows = input_rows / PlanesOf(stage);
  const int64_t most_tiles = MostGroups(stage, group_rows) * column_tiles;
  const int panel_bytes = input_rows * kPanelRowBytes;
  const int stage_bytes = Shape::kWeightBytes + Shape::kPanels * panel_bytes + Shape::kScaleBytes;
  GlobalRows inputs = InputRowsOf(stage.source);
  if constexpr (Shape::kFp8Inputs)
    inputs = {.base = stage.source_copy, .row_bytes = stage.source.width};
  if (!AlignedTo16(0, inputs.base)) return false;
  Call call{.stage = stage,
            .inputs = inputs.base,
            .input_row_bytes = inputs.row_bytes,
            .group_rows = Divisor(group_rows),
            .band_tiles = Divisor(kBandGroups * column_tiles),
            .column_tiles = column_tiles,
            .panel_bytes = panel_bytes,
            .stage_bytes = stage_bytes,
            .stages = std::min(Shape::kRingOffset / stage_bytes, kMostStages)};
  if (most_tiles > INT32_MAX / 2) return false;
  for (int slab = 0; slab < Shape::kSlabs; ++slab) {
    if (!MapSlab<Shape>(matrices, slab, call.slabs[slab])) return false;
  }
  if constexpr (Shape::kFp8Inputs) NarrowInputs(stage, queue);
  const int64_t blocks = std::min<int64_t>(most_tiles, Shape::kBlocksPerSm * Multiprocessors());
  Launch(queue, ProjectKernel<Shape>, {blocks, kThreads, Shape::kRingOffset + sizeof(Ring)}, call);
  return true;
}

// Large batches are bound by the L2 cache and by the cost of a stage, and two slabs halve both.
bool WantsTwoSlabs(const ProjectStage& stage, int least_rows) {
  return stage.matrices.outputs % 32 == 0 &&
         std::min(MeanInputRows(stage), FillingInputRows(stage, 2 * kSlabPairs)) >= least_rows;
}

template <class Format, int kMostInputRows>
bool TryOneSlab(const ProjectStage& stage, CudaQueue& queue) {
  if (WantedInputRows(stage, kSlabPairs) <= kFewInputRows &&
      FillingInputRows(stage, kSlabPairs) > 0) {
    return TryProject<TileShape<Format, kFewInputRows>>(stage, queue);
  }
  return TryProject<TileShape<Format, kMostInputRows>>(stage, queue);
}

bool TryBf16(const ProjectStage& stage, CudaQueue& queue) {
  if (stage.matrices.transposed)
    return TryProject<TileShape<TransposedBf16Weights, 192>>(stage, queue);
  // For one token, the general kernel's smaller tiles spread the reads over the SMs more evenly.
  if (stage.lone.ids) return false;
  if (WantsTwoSlabs(stage, 48)) return TryProject<TileShape<Bf16Weights, 192, 2>>(stage, queue);
  return TryOneSlab<Bf16Weights, 192>(stage, queue);
}

bool TryFp8(const ProjectStage& stage, CudaQueue& queue) {
  if (stage.source_scales == nullptr) return TryOneSlab<Fp8Weights, 128>(stage, queue);
  // Long rows gain nothing from two slabs, which leave registers for fewer input rows.
  if (stage.matrices.inputs <= 4096 && WantsTwoSlabs(stage, 24)) {
    return TryProject<TileShape<Fp8WeightsAndInputs, 128, 2>>(stage, queue);
  }
  return TryProject<TileShape<Fp8WeightsAndInputs, 192>>(stage, queue);
}

bool TryAnyFormat(const ProjectStage& stage, CudaQueue& queue) {
  switch (stage.matrices.dtype) {
    case DType::kBF16:
      return TryBf16(stage, queue);
    case DType::kF8E4M3:
      return TryFp8(stage, queue);
    default:
      return false;
  }
}

}  // namespace
}  // namespace hopper

bool TryProjectOnHopper(const ProjectStage& stage, CudaQueue& queue) {
  return hopper::Runs() && stage.matrices.outputs % 16 == 0 && hopper::TryAnyFormat(stage, queue);
}

}  // namespace moed::internal
