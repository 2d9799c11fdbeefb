// Fills a stage's source_copy, where the input rows cannot be multiplied as they are: for an order,
// and for a wide shape. That one pairs lane t's weights with word t of each chunk of inputs, so in
// each span, pair i of run t becomes word t of chunk i.
#pragma once

#include "moed/kernels/experts/nibbles/pipeline.cuh"

namespace moed::internal::nibbles {

constexpr int kArrangeThreads = 256;
constexpr uint32_t kRunPairs = kRunInputs / 2;
constexpr uint32_t kSpanPairs = kSpanInputs / 2;

// For any rows. A block takes one, and first brings it into shared memory if it is `staged`, where
// scattered reads cost far less.
static __global__ void __launch_bounds__(kArrangeThreads)
    GatherInputsKernel(const __grid_constant__ ProjectStage stage, bool wide, bool staged) {
  constexpr uint32_t kBf16Nan = 0x7FFF;
  extern __shared__ __align__(16) uint16_t staged_row[];
  const Matrices& matrices = stage.matrices;
  const GlobalRows source = InputRowsOf(stage.source);
  const uint32_t inputs = matrices.inputs;
  const int split = PlanesOf(stage) - 1;
  const int row = blockIdx.x >> split;
  AwaitPreviousKernel();
  // The rows of no expert were never written.
  if ((matrices.ordered || stage.second) && !stage.HasExpert(row)) return;

  const int64_t source_row = matrices.ordered ? stage.SourceRow(row) : row;
  const auto* from = reinterpret_cast<const uint16_t*>(
      source.base + ((source_row << split) + (blockIdx.x & split)) * source.row_stride);
  const int expert = matrices.ordered ? stage.ExpertOf(row) : 0;
  if (staged) {
    for (uint32_t at = 8 * threadIdx.x; at < inputs; at += 8 * kArrangeThreads) {
      *reinterpret_cast<uint4*>(staged_row + at) = *reinterpret_cast<const uint4*>(from + at);
    }
    __syncthreads();
    from = staged_row;
  }
  const uint32_t words = stage.source.CopyRowBytes() / 4;
  for (int version = 0; version < stage.CopiedVersions(); ++version) {
    const int64_t first_place = matrices.OrderOffset(expert, version);
    const int32_t* __restrict__ order = matrices.order + first_place;
    uint32_t* to = reinterpret_cast<uint32_t*>(stage.source_copy) +
                   (version * stage.CopiedRows() + blockIdx.x) * words;
    // The loads of several words go first, since a store or a report would hold up the next.
    constexpr int kAtOnce = 4;
    for (uint32_t first = threadIdx.x; first < words; first += kAtOnce * kArrangeThreads) {
      const uint32_t within = first % kSpanPairs;
      const uint32_t pair = wide ? first - within + within % 4 * kRunPairs + within / 4 : first;
      const auto column = [&](int i) { return 2 * (pair + i / 2 * kArrangeThreads) + i % 2; };
      uint32_t values[2 * kAtOnce];
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        values[i] = column(i) >= inputs ? 0 : matrices.ordered ? order[column(i)] : column(i);
      }
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        if (values[i] >= inputs) Report(matrices.status, Fault::kBadOrder, first_place + column(i));
        values[i] = column(i) >= inputs ? 0 : values[i] < inputs ? from[values[i]] : kBf16Nan;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t word = first + i * kArrangeThreads;
        if (word < words) to[word] = values[2 * i] | values[2 * i + 1] << 16;
      }
    }
  }
}

// For aligned rows without an order. A thread takes the same chunk of a span's four runs.
static __global__ void __launch_bounds__(kArrangeThreads)
    InterleaveRunsKernel(const __grid_constant__ ProjectStage stage, Divisor row_spans) {
  const GlobalRows source = InputRowsOf(stage.source);
  const uint32_t span = GridThread() / 4;
  const uint32_t row = row_spans.Quotient(span);
  const int first = (span - row * row_spans.value()) * 2 * kSpanInputs + QuadLane() * kChunkBytes;
  AwaitPreviousKernel();
  if (row >= stage.CopiedRows() || (stage.second && !stage.HasExpert(row / PlanesOf(stage))))
    return;

  Pairs runs[4];
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    const int at = first + run * 2 * kRunInputs;
    const auto* from = reinterpret_cast<const uint4*>(source.base + row * source.row_stride + at);
    runs[run] = BitCast<Pairs>(at < source.row_bytes ? *from : uint4{});
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    reinterpret_cast<uint4*>(stage.source_copy)[4 * GridThread() + i] = {
        runs[0].words[i], runs[1].words[i], runs[2].words[i], runs[3].words[i]};
  }
}

inline void ArrangeInputs(const ProjectStage& stage, bool wide, CudaQueue& queue) {
  const GlobalRows source = InputRowsOf(stage.source);
  const bool aligned = AlignedTo16(source.row_bytes, source.base);
  const int row_spans = CeilDiv(stage.source.width, kSpanInputs);
  if (aligned && !stage.matrices.ordered) {
    const int64_t blocks = CeilDiv(4 * stage.CopiedRows() * row_spans, kArrangeThreads);
    return Launch(queue, InterleaveRunsKernel,
                  {.blocks = blocks, .threads = kArrangeThreads, .followed = true}, stage,
                  Divisor(row_spans));
  }
  const bool staged = aligned && source.row_bytes <= kSharedBytesEverywhere;
  Launch(queue, GatherInputsKernel,
         {.blocks = stage.CopiedRows(),
          .threads = kArrangeThreads,
          .shared_bytes = staged ? static_cast<size_t>(source.row_bytes) : 0,
          .followed = true},
         stage, wide, staged);
}

}  // namespace moed::internal::nibbles
