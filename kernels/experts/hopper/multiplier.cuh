// The warps that empty the ring. Each decodes its eight pairs of weight rows into registers while
// the tensor cores multiply the ones before, and stores its sums straight from registers.
#pragma once

#include "moed/kernels/experts/hopper/sum_writer.cuh"
#include "moed/kernels/experts/tile_loads.cuh"

namespace moed::internal::hopper {

// This thread's part of one row of its pair, in any stage.
template <class Format>
class WeightReader {
 public:
  using Layout = StageLayout<Format>;

  __device__ __forceinline__ WeightReader(const ProjectStage& stage, const PairTile& tile,
                                          int half) {
    row_ = OwnPair() / 8 * 16 + half * 8 + OwnPair() % 8;
    if constexpr (kTransposed<Format>) {
      row_ = stage.matrices.halves == 2 ? half * kTilePairs + OwnPair() : 2 * OwnPair() + half;
    } else if constexpr (Format::kBits == 4) {
      const int pair = min(tile.first_pair + OwnPair(), stage.matrices.outputs / 2 - 1);
      const auto* scales =
          Format::Scales(stage.matrices, tile.expert, OutputOfPair(stage, pair, half));
      scale_shift_ = reinterpret_cast<uintptr_t>(scales) % 4 * 8;
    }
  }

  __device__ __forceinline__ void LoadScales(const uint8_t* staged) {
    if constexpr (Format::kBits == 8) {
      scales_ = Format::ScalePair(*reinterpret_cast<const uint32_t*>(staged + 8 * row_));
    } else if constexpr (Format::kBits == 4) {
      const uint2 words = *reinterpret_cast<const uint2*>(staged + 8 * row_);
      scales_ = __funnelshift_r(words.x, words.y, scale_shift_);
    }
  }

  __device__ __forceinline__ Pairs Decode(const uint8_t* weights, int step) const {
    Pairs pairs;
    if constexpr (kTransposed<Format>) {
      const uint8_t* box = weights + row_ / kTilePairs * (Layout::kWeightBytes / 2);
      const auto value = [&](int eight, int odd) -> uint32_t {
        return *reinterpret_cast<const uint16_t*>(
            box + eight * 8 * 128 + Swizzled<128>(2 * QuadLane() + odd, row_ % kTilePairs * 2));
      };
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs.words[i] = __byte_perm(value(4 * step + i, 0), value(4 * step + i, 1), 0x5410);
    } else {
      uint32_t scale = scales_;
      if constexpr (Format::kBits == 4) scale = Format::ScalePair(scales_ >> 8 * step & 0xFF);
      const auto row = [&](uint32_t byte) {
        return weights + Swizzled<Layout::kRowBytes>(row_, byte);
      };
      Format::Decode(row, step, scale, &pairs);
    }
    return pairs;
  }

 private:
  uint32_t row_;
  uint32_t scale_shift_ = 0;
  uint32_t scales_ = 0;
};

// Sum 4 n + 2 half + i belongs to input row 8 n + 2 QuadLane() + i.
template <class Format, int kRows>
__device__ __forceinline__ void MultiplyRows(const Call& call, const PairTile& tile,
                                             const uint8_t* ring, Barriers& barriers,
                                             Cursor& cursor, float* sums) {
  using Layout = StageLayout<Format>;
  constexpr int kPartSteps = Layout::kSteps / 2;
  WeightReader<Format> readers[] = {{call.stage, tile, 0}, {call.stage, tile, 1}};
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) Pin(sums[i] = 0);
  const int stages = CeilDiv(call.stage.matrices.inputs, Layout::kInputs);
  int previous_slot = 0;
#pragma unroll 1
  for (int number = 0; number < stages; ++number, cursor.Advance(call.stages)) {
    barriers.full[cursor.slot].Await(cursor.parity);
    FenceAsyncUnits();
    const uint8_t* weights = ring + cursor.slot * call.stage_bytes;
    const uint8_t* panels = weights + Layout::kWeightBytes;
    for (auto& reader : readers) reader.LoadScales(panels + Layout::kPanels * call.panel_bytes);
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      Pairs decoded[kPartSteps][2];
#pragma unroll
      for (int i = 0; i < 2 * kPartSteps; ++i) {
        Pairs& pairs = decoded[i / 2][i % 2] =
            readers[i % 2].Decode(weights, part * kPartSteps + i / 2);
        for (uint32_t& word : pairs.words) Pin(word);
      }
      BeginMultiplies();
      const uint64_t inputs =
          DescribeRows(panels + (Layout::kPanels - 1) * part * call.panel_bytes);
#pragma unroll
      for (int i = 0; i < 2 * kPartSteps; ++i) {
        const int chunk = (part * 2 * kPartSteps + i) * 2 % 8;
        StartMultiply<kRows>(decoded[i / 2][0], decoded[i / 2][1], i % 2 * 2, inputs + chunk, sums);
      }
      CommitMultiplies();
      AwaitMultiplies<1>();
      if (part == 0 && number > 0 && Lane() == 0) barriers.empty[previous_slot].Arrive();
    }
    previous_slot = cursor.slot;
  }
  AwaitMultiplies<0>();
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) Pin(sums[i]);
  if (Lane() == 0) barriers.empty[previous_slot].Arrive();
}

// Calls `work` with the least of a few sizes that covers `input_rows`.
template <int kMost, int kRows = 16, class Work>
__device__ __forceinline__ bool WithCoveringSize(int input_rows, Work work) {
  if constexpr (kRows < kMost) {
    constexpr int kNext = kRows + std::min(kRows, 64);
    if (input_rows > kRows) return WithCoveringSize<kMost, kNext>(input_rows, work);
  }
  return work(std::integral_constant<int, kRows>());
}

template <class Format>
__device__ __forceinline__ void MultiplyTiles(const Call& call, const uint8_t* ring,
                                              Barriers& barriers) {
  constexpr int kMostRows = StageLayout<Format>::kMostInputRows;
  Cursor cursor;
  ForEachTile(call, [&](const PairTile& tile) {
    const SumWriter<Format> writer(call.stage, tile);
    float local[kMostRows / 2];
    const bool unwritten =
        WithCoveringSize<kMostRows>(tile.rows * PlanesOf(call.stage), [&](auto size) {
          constexpr int kRows = decltype(size)::value;
          float sums[kRows / 2];
          MultiplyRows<Format, kRows>(call, tile, ring, barriers, cursor, sums);
          return writer.Write(sums, local);
        });
    if (unwritten) writer.WriteAny(local);
    __syncwarp();
  });
}

}  // namespace moed::internal::hopper
