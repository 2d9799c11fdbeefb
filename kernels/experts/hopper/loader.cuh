// The warps that fill the ring. One thread asks the copy engine for the weights, and all of them
// gather the input rows and the scales. They run ahead into the next tile, so the reads never
// pause.
#pragma once

#include "moed/kernels/experts/hopper/pipeline.cuh"
#include "moed/kernels/experts/tile_loads.cuh"

namespace moed::internal::hopper {

template <class Format>
__device__ __forceinline__ void StartWeights(const Call& call, const PairTile& tile, int number,
                                             uint8_t* to, Barrier& full) {
  using Layout = StageLayout<Format>;
  full.ArriveAndExpect(Layout::kWeightBytes);
  if constexpr (kTransposed<Format>) {
    const int first = OutputOfPair(call.stage, tile.first_pair, 0);
    const int apart = call.stage.matrices.halves == 2 ? call.stage.width() : kTilePairs;
    for (int box = 0; box < 2; ++box) {
      StartBoxCopy(to + box * Layout::kWeightBytes / 2, call.weights,
                   {2 * (first + box * apart), number * Layout::kInputs, 0, 0, tile.expert}, full);
    }
  } else {
    StartBoxCopy(to, call.weights,
                 {number * Layout::kRowBytes, 0, 0, tile.first_pair / 8, tile.expert}, full);
  }
}

// Reads up to four of the `left` bytes at `from`, and fills the rest of the word with zeros.
__device__ __forceinline__ void StartWordCopy(void* to, const uint8_t* from, int left) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(SharedAddress(to)),
               "l"(left > 0 ? from : from - 4), "r"(max(min(left, 4), 0))
               : "memory");
}

// A stage takes four bytes of a row's scales in either format. MXFP4's need not be aligned, so the
// two words around them are staged.
template <class Format>
class ScaleLoader {
 public:
  __device__ __forceinline__ ScaleLoader(const ProjectStage& stage, const PairTile& tile) {
    if constexpr (Format::kScaled) {
      const int pair = tile.first_pair + threadIdx.x / 16 * 8 + threadIdx.x % 8;
      const int output =
          OutputOfPair(stage, min(pair, stage.matrices.outputs / 2 - 1), threadIdx.x / 8 % 2);
      const auto* scales = Format::Scales(stage.matrices, tile.expert, output);
      const int offset = reinterpret_cast<uintptr_t>(scales) % 4;
      words_ = reinterpret_cast<const uint8_t*>(scales) - offset;
      bytes_ = offset +
               CeilDiv(stage.matrices.inputs, Format::kScaleSteps * kStepInputs) * sizeof(*scales);
    }
  }

  __device__ __forceinline__ void Start(int number, uint8_t* to) const {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int at = 4 * (number + word);
      StartWordCopy(to + 8 * threadIdx.x + 4 * word, words_ + at, bytes_ - at);
    }
  }

 private:
  static constexpr int kWords = Format::kScaled ? 8 / Format::kBits : 0;

  const uint8_t* words_ = nullptr;
  int bytes_ = 0;
};

template <class Format>
__device__ __forceinline__ void LoadTiles(const Call& call, uint8_t* ring, Barriers& barriers) {
  using Layout = StageLayout<Format>;
  constexpr int kRowsAtOnce = kLoaders / 8;
  constexpr int kCopies = Layout::kMostInputRows / kRowsAtOnce;
  const ProjectStage& stage = call.stage;
  const GlobalRows source = InputRowsOf(stage.source);
  const int split = PlanesOf(stage) - 1;
  const int stages = CeilDiv(stage.matrices.inputs, Layout::kInputs);
  const int first_row = threadIdx.x / 8;
  const int byte = threadIdx.x % 8 * kChunkBytes;
  Cursor cursor;
  ForEachTile(call, [&](const PairTile& tile) {
    const int own_rows = CeilDiv((tile.rows << split) - first_row, kRowsAtOnce);
    uint32_t rows[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int index = first_row + i * kRowsAtOnce;
      rows[i] = i < own_rows ? stage.SourceRow(tile.first_row + (index >> split)) : 0;
    }
    const uint8_t* plane = source.base + (first_row & split) * source.row_bytes;
    const uint32_t pitch = source.row_bytes << split;
    const ScaleLoader<Format> scales(stage, tile);
#pragma unroll 1
    for (int number = 0; number < stages; ++number, cursor.Advance(call.stages)) {
      barriers.empty[cursor.slot].Await(cursor.parity ^ 1);
      Barrier& full = barriers.full[cursor.slot];
      uint8_t* to = ring + cursor.slot * call.stage_bytes;
      if (threadIdx.x == 0) StartWeights<Format>(call, tile, number, to, full);
      to += Layout::kWeightBytes;
#pragma unroll
      for (int panel = 0; panel < Layout::kPanels; ++panel, to += call.panel_bytes) {
        const int at = (number * Layout::kPanels + panel) * 2 * kPanelInputs + byte;
        const bool inside = at < source.row_bytes;
        const uint8_t* from = plane + (inside ? at : 0);
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          if (i >= own_rows) break;
          StartCopy(to + Swizzled<128>(first_row, byte) + i * kRowsAtOnce * 128,
                    from + uint64_t{rows[i]} * pitch, inside ? kChunkBytes : 0);
        }
      }
      scales.Start(number, to);
      full.ArriveAfterCopies();
    }
  });
  CommitCopies();
  AwaitCopies<0>();
}

}  // namespace moed::internal::hopper
