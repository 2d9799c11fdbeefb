// The grouped GEMM for weights of 8 bits or more, for any GPU, shape and alignment, with a block
// for each tile. Every sum is one chain of tensor-core instructions along its row, the same in
// every tiling, so a token's bits do not depend on its batch.
#pragma once

#include "moed/kernels/experts/activation.h"
#include "moed/kernels/experts/tile_scales.cuh"

namespace moed::internal {

template <class Shape>
union TileMemory {
  using Format = typename Shape::Format;
  using Weights = StagedRows<Shape::kOutputs, Format::kBits, Shape::kSteps>;
  using Inputs = StagedRows<Shape::kInputRows, 16, Shape::kSteps>;

  struct {
    Weights weights[Shape::kStages];
    Inputs inputs[Shape::kStages];
    typename TileScales<Shape>::Staged scales;
  } staged;
  // The last two rows have the biases and the row scales. The spare floats spread a warp's stores
  // over all banks.
  alignas(16) float sums[Shape::kInputRows + 2][Shape::kOutputs + 4];
};

template <class Shape>
class WarpSums {
 public:
  using Memory = TileMemory<Shape>;
  using Format = typename Shape::Format;
  using Scales = typename TileScales<Shape>::StageScales;

  __device__ __forceinline__ void AddStage(const typename Memory::Weights& weights,
                                           const typename Memory::Inputs& inputs,
                                           const Scales& scales) {
#pragma unroll
    for (int step = 0; step < Shape::kSteps; ++step) {
      Pairs values[kAcross];
#pragma unroll
      for (int n = 0; n < kAcross; ++n) {
        values[n] = LoadPairs(inputs.QuadRow(Shape::WarpInputRow() + 8 * n), step);
      }
#pragma unroll
      for (int m = 0; m < kDown; ++m) {
        Pairs terms[2][Format::kTerms];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Format::Decode(weights.QuadRow(Shape::WarpOutput() + 16 * m + 8 * half), step,
                         scales.Of(2 * m + half, step), terms[half]);
        }
        AddTerms(terms[0], terms[1], values, sums_[m]);
      }
    }
  }

  __device__ __forceinline__ void Store(Memory& memory) const {
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
#pragma unroll
      for (int n = 0; n < kAcross; ++n) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          memory.sums[Shape::WarpInputRow() + 8 * n + Lane() % 4 * 2 + i % 2]
                     [Shape::WarpOutput() + 16 * m + Lane() / 4 + i / 2 * 8] = sums_[m][n][i];
        }
      }
    }
  }

 private:
  static constexpr int kDown = Shape::kWarpOutputs / 16;
  static constexpr int kAcross = Shape::kWarpInputRows / 8;

  static __device__ __forceinline__ void AddTerms(const Pairs* upper, const Pairs* lower,
                                                  const Pairs* values, float (*sums)[4]) {
#pragma unroll
    for (int term = 0; term < Format::kTerms; ++term) {
#pragma unroll
      for (int word = 0; word < 4; word += 2) {
#pragma unroll
        for (int n = 0; n < kAcross; ++n) {
          MultiplyAdd(upper[term], lower[term], values[n], word, sums[n]);
        }
      }
    }
  }

  float sums_[kDown][kAcross][4] = {};
};

// Leaves the tile's sums in shared memory. A second projection reads its first weights before it
// waits for the previous kernel.
template <class Shape>
__device__ __forceinline__ void MultiplyTile(const ProjectStage& stage, const Tile& tile,
                                             TileMemory<Shape>& memory) {
  using Memory = TileMemory<Shape>;
  constexpr int kBits = Shape::Format::kBits;
  constexpr int kStages = Shape::kStages;
  const int input_rows = tile.rows * tile.planes;
  auto& staged = memory.staged;
  const int stages = CeilDiv(stage.matrices.inputs, Shape::kSteps * kStepInputs);
  const auto output_at = [&](int index) -> uint32_t {
    return OutputAt<Shape::kOutputs>(stage, tile, index);
  };
  const RowCopier<typename Memory::Weights, Shape::kThreads, UnitOf<kBits>> weights(
      WeightRowsOf<kBits>(stage.matrices, tile.expert), Shape::kOutputs, output_at, staged.weights);
  const TileScales<Shape> scales(stage, tile, staged.scales);
  const auto start_weights = [&](int number, int slot) {
    weights.template Start<true>(number, slot);
    scales.Start(number);
  };
#pragma unroll 1
  for (int number = 0; number < min(kStages - 1, stages); ++number) start_weights(number, number);
  const RowCopier<typename Memory::Inputs, Shape::kThreads, uint16_t> inputs(
      InputRowsOf(stage.source), input_rows,
      [&](int index) -> uint32_t {
        const int split = tile.planes - 1;
        const uint32_t source_row = stage.SourceRow(tile.first_row + (index >> split));
        return (source_row << split) + (index & split);
      },
      staged.inputs);
  if (stage.second) AwaitPreviousKernel();
#pragma unroll 1
  for (int number = 0; number < kStages - 1; ++number) {
    if (number < stages) inputs.Start(number, number);
    CommitCopies();
  }
  float bias = 0;
  float row_scale = 1;
  if (threadIdx.x < Shape::kOutputs) {
    const Matrices& matrices = stage.matrices;
    const int64_t row = int64_t{tile.expert} * matrices.outputs + output_at(threadIdx.x);
    if (matrices.bias) bias = matrices.bias[row];
    if (matrices.row_scales != nullptr) row_scale = matrices.row_scales[row];
  }

  WarpSums<Shape> sums;
  const int own_rows = input_rows - Shape::WarpInputRow();
  int slot = 0;
  int free_slot = kStages - 1;
#pragma unroll 1
  for (int number = 0; number < stages; ++number) {
    AwaitCopies<kStages - 2>();
    __syncthreads();
    if (const int ahead = number + kStages - 1; ahead < stages) {
      start_weights(ahead, free_slot);
      inputs.Start(ahead, free_slot);
    }
    CommitCopies();
    if (Shape::kWarpInputRows == Shape::kInputRows || own_rows > 0)
      sums.AddStage(staged.weights[slot], staged.inputs[slot], scales.OfStage(number));
    free_slot = slot;
    slot = slot + 1 == kStages ? 0 : slot + 1;
  }
  __syncthreads();
  sums.Store(memory);
  if (threadIdx.x < Shape::kOutputs) {
    memory.sums[Shape::kInputRows][threadIdx.x] = bias;
    memory.sums[Shape::kInputRows + 1][threadIdx.x] = row_scale;
  }
  __syncthreads();
}

constexpr int kColumnsPerThread = 4;

__device__ __forceinline__ void StoreColumns(const ProjectStage& stage, int row, int column,
                                             const float (&values)[kColumnsPerThread]) {
  const int64_t at = int64_t{row} * stage.width() + column;
  float* wide = static_cast<float*>(stage.target) + at;
  __nv_bfloat16* narrow = static_cast<__nv_bfloat16*>(stage.target) + at;
  if (stage.width() % kColumnsPerThread != 0) {
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i) {
      if (column + i >= stage.width()) break;
      if (stage.target_dtype == DType::kF32) {
        wide[i] = values[i];
      } else {
        narrow[i] = __float2bfloat16(values[i]);
      }
    }
  } else if (stage.target_dtype == DType::kF32) {
    *reinterpret_cast<float4*>(wide) = {values[0], values[1], values[2], values[3]};
  } else {
    *reinterpret_cast<uint2*>(narrow) = {Bf16Pair(values[0], values[1]),
                                         Bf16Pair(values[2], values[3])};
  }
}

// `sums` has a row of `pitch` floats for each input row, and the row scales follow the biases.
__device__ __forceinline__ void FinishTile(const ProjectStage& stage, const Tile& tile,
                                           const float* sums, const float* biases, int pitch,
                                           int columns, float sum_scale) {
  const int row_threads = columns / kColumnsPerThread;
  const int index = threadIdx.x % row_threads * kColumnsPerThread;
  const int column = tile.first_column + index;
  const int up_index = stage.gated() ? index + columns : index;
  if (column >= stage.width()) return;
  const auto load = [&](int row, int at) {
    const float* first = sums + row * tile.planes * pitch + at;
    float4 sum = *reinterpret_cast<const float4*>(first);
    if (tile.planes > 1) {
      const float4 rest = *reinterpret_cast<const float4*>(first + pitch);
      sum = {sum.x + rest.x, sum.y + rest.y, sum.z + rest.z, sum.w + rest.w};
    }
    return BitCast<std::array<float, kColumnsPerThread>>(sum);
  };
#pragma unroll 1
  for (int row = threadIdx.x / row_threads; row < tile.rows; row += blockDim.x / row_threads) {
    const auto firsts = load(row, index);
    const auto ups = load(row, up_index);
    const float weight = sum_scale * stage.InputWeight(tile.first_row + row);
    float values[kColumnsPerThread];
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i) {
      values[i] =
          Finished(stage, fmaf(firsts[i], weight * biases[pitch + index + i], biases[index + i]),
                   fmaf(ups[i], weight * biases[pitch + up_index + i], biases[up_index + i]));
    }
    StoreColumns(stage, tile.first_row + row, column, values);
  }
}

struct BlockOrder {
  Divisor group_rows;
  Divisor band_groups;
  Divisor band_blocks;
};

// Without a bound, the compiler takes so many registers that fewer blocks fit than memory allows.
template <class Shape>
constexpr int kBlocksPerSm = std::clamp<int>((220 << 10) / sizeof(TileMemory<Shape>), 2,
                                             std::max((Shape::kWarpOutputs == 16     ? 768
                                                       : Shape::kWarpInputRows <= 32 ? 512
                                                       : Shape::Format::kScaled      ? 384
                                                                                     : 256) /
                                                          Shape::kThreads,
                                                      2));

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, kBlocksPerSm<Shape>)
    ProjectKernel(const __grid_constant__ ProjectStage stage, BlockOrder order) {
  extern __shared__ __align__(128) uint8_t tile_memory[];
  auto& memory = *reinterpret_cast<TileMemory<Shape>*>(tile_memory);
  const uint32_t band = order.band_blocks.Quotient(blockIdx.x);
  const uint32_t within = blockIdx.x - band * order.band_blocks.value();
  const uint32_t column_tile = order.band_groups.Quotient(within);
  const uint32_t group = within + (band - column_tile) * order.band_groups.value();
  const int columns = TileColumns<Shape::kOutputs>(stage);
  const int planes = PlanesOf(stage);
  if (!stage.second) AwaitPreviousKernel();

  if (blockIdx.x == 0) stage.StoreLoneRow(threadIdx.x);
  const Tile tile{FindGroup(stage, order.group_rows, group),
                  static_cast<int>(column_tile) * columns, planes};
  if (tile.rows == 0) return AwaitPreviousKernel();
  MultiplyTile(stage, tile, memory);
  FinishTile(stage, tile, memory.sums[0], memory.sums[Shape::kInputRows], Shape::kOutputs + 4,
             columns, Shape::Format::kSumScale);
}

template <class Shape>
void LaunchProject(const ProjectStage& stage, CudaQueue& queue) {
  static_assert(sizeof(TileMemory<Shape>) <= kSharedBytesEverywhere);
  const int64_t size = Shape::kInputRows / PlanesOf(stage);
  const int64_t most_groups = MostGroups(stage, size);
  const int64_t band_groups = std::min<int64_t>(most_groups, kBandGroups);
  const int64_t column_tiles = CeilDiv(stage.width(), TileColumns<Shape::kOutputs>(stage));
  Launch(queue, ProjectKernel<Shape>,
         {RoundUp(most_groups, band_groups) * column_tiles, Shape::kThreads,
          sizeof(TileMemory<Shape>)},
         stage, {Divisor(size), Divisor(band_groups), Divisor(band_groups * column_tiles)});
}

}  // namespace moed::internal
