// The grouped GEMM for any GPU, shape and alignment, with a block for each tile. Every sum is one
// chain of tensor-core instructions along its row, the same in every tiling, so a token's bits do
// not depend on its batch.
#pragma once

#include "moed/kernels/experts/activation.h"
#include "moed/kernels/experts/tile_loads.cuh"

namespace moed::internal {

template <class Shape>
union TileMemory {
  using Weights = StagedRows<Shape::kOutputs, Shape::Format::kBits, Shape::kSteps>;
  using Inputs = StagedRows<Shape::kInputRows, 16, Shape::kSteps>;

  struct {
    Weights weights[Shape::kStages];
    Inputs inputs[Shape::kStages];
    typename ScaleCopier<Shape>::Staged scales[2];
  } staged;
  // The spare floats spread a warp's stores over all banks.
  alignas(16) float sums[Shape::kInputRows][Shape::kOutputs + 4];
};

__device__ __forceinline__ void MultiplyAdd(const Pairs& upper, const Pairs& lower,
                                            const Pairs& inputs, int word, float (&sums)[4]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper.words[word]), "r"(lower.words[word]), "r"(upper.words[word + 1]),
        "r"(lower.words[word + 1]), "r"(inputs.words[word]), "r"(inputs.words[word + 1]));
}

template <class Shape>
class WarpSums {
 public:
  using Memory = TileMemory<Shape>;
  using Format = typename Shape::Format;

  __device__ __forceinline__ void AddStage(const typename Memory::Weights& weights,
                                           const typename Memory::Inputs& inputs,
                                           const typename ScaleCopier<Shape>::Staged& scales) {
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
          const int first = Shape::WarpOutput() + 16 * m + 8 * half;
          const uint32_t scale = Format::kScaled ? scales[step][first + Lane() / 4] : 0;
          Format::Decode(weights.QuadRow(first), step, scale, terms[half]);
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

// Leaves the tile's sums in shared memory.
template <class Shape>
__device__ __forceinline__ void MultiplyTile(const ProjectStage& stage, const Tile& tile,
                                             TileMemory<Shape>& memory) {
  using Memory = TileMemory<Shape>;
  constexpr int kBits = Shape::Format::kBits;
  constexpr int kStages = Shape::kStages;
  const int input_rows = tile.rows * tile.planes;
  const RowCopier<typename Memory::Weights, Shape::kThreads, UnitOf<kBits>> weights(
      WeightRowsOf<kBits>(stage.matrices, tile.expert),
      [&](int index) -> uint32_t { return OutputAt<Shape::kOutputs>(stage, tile, index); });
  const RowCopier<typename Memory::Inputs, Shape::kThreads, uint16_t> inputs(
      InputRowsOf(stage.source), [&](int index) -> uint32_t {
        if (index >= input_rows) return UINT32_MAX;
        const int split = tile.planes - 1;
        const uint32_t source_row = stage.SourceRow(tile.first_row + (index >> split));
        return (source_row << split) + (index & split);
      });
  ScaleCopier<Shape> scales(stage, tile);
  auto& staged = memory.staged;
  const int stages = CeilDiv(stage.matrices.inputs, Shape::kSteps * kStepInputs);
  const auto start = [&](int number, int slot) {
    if (number < stages) {
      weights.Start(number, staged.weights[slot]);
      inputs.Start(number, staged.inputs[slot]);
    }
    CommitCopies();
  };

  scales.Load(0);
#pragma unroll 1
  for (int number = 0; number < kStages - 1; ++number) start(number, number);
  WarpSums<Shape> sums;
  int slot = 0;
  int free_slot = kStages - 1;
#pragma unroll 1
  for (int number = 0; number < stages; ++number) {
    scales.Store(staged.scales[number % 2]);
    AwaitCopies<kStages - 2>();
    __syncthreads();
    scales.Load(number + 1);
    start(number + kStages - 1, free_slot);
    if (Shape::WarpInputRow() < input_rows) {
      sums.AddStage(staged.weights[slot], staged.inputs[slot], staged.scales[number % 2]);
    }
    free_slot = slot;
    slot = slot + 1 == kStages ? 0 : slot + 1;
  }
  __syncthreads();
  sums.Store(memory);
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

// `sums` has a row of `pitch` floats for each input row.
__device__ __forceinline__ void FinishTile(const ProjectStage& stage, const Tile& tile,
                                           const float* sums, int pitch, int columns,
                                           float sum_scale) {
  const int row_threads = columns / kColumnsPerThread;
  const int index = threadIdx.x % row_threads * kColumnsPerThread;
  const int column = tile.first_column + index;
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
  float biases[2][kColumnsPerThread];
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) {
    const int inside = min(column + i, stage.width() - 1);
    biases[0][i] = stage.Bias(tile.expert, inside, 0);
    biases[1][i] = stage.Bias(tile.expert, inside, 1);
  }
#pragma unroll 2
  for (int row = threadIdx.x / row_threads; row < tile.rows; row += blockDim.x / row_threads) {
    const auto firsts = load(row, index);
    const auto ups = stage.gated() ? load(row, index + columns) : firsts;
    const float weight = sum_scale * stage.InputWeight(tile.first_row + row);
    float values[kColumnsPerThread];
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i) {
      values[i] = Finished(stage, fmaf(firsts[i], weight, biases[0][i]),
                           fmaf(ups[i], weight, biases[1][i]));
    }
    StoreColumns(stage, tile.first_row + row, column, values);
  }
}

struct BlockOrder {
  Divisor group_rows;
  Divisor band_groups;
  Divisor band_blocks;
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 2)
    ProjectKernel(const __grid_constant__ ProjectStage stage, BlockOrder order) {
  extern __shared__ __align__(128) uint8_t tile_memory[];
  auto& memory = *reinterpret_cast<TileMemory<Shape>*>(tile_memory);
  const uint32_t band = order.band_blocks.Quotient(blockIdx.x);
  const uint32_t within = blockIdx.x - band * order.band_blocks.value();
  const uint32_t column_tile = order.band_groups.Quotient(within);
  const uint32_t group = within + (band - column_tile) * order.band_groups.value();
  const int columns = TileColumns<Shape::kOutputs>(stage);
  const int planes = PlanesOf(stage);
  AwaitPreviousKernel();

  if (blockIdx.x == 0) stage.StoreLoneRow(threadIdx.x);
  const Tile tile{FindGroup(stage, order.group_rows, group),
                  static_cast<int>(column_tile) * columns, planes};
  if (tile.rows == 0) return;
  MultiplyTile(stage, tile, memory);
  FinishTile(stage, tile, memory.sums[0], Shape::kOutputs + 4, columns, Shape::Format::kSumScale);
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
