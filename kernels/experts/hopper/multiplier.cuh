// The warps that empty the ring. Each has eight pairs of each slab, and stores its sums straight
// from registers.
#pragma once

#include "moed/kernels/experts/hopper/multiply.cuh"
#include "moed/kernels/experts/hopper/weight_reader.cuh"

namespace moed::internal::hopper {

template <class Shape>
using Writer = PairWriter<typename Shape::Format, Shape::kSlabs, Shape::kMostInputRows>;
template <class Shape>
using Sums = typename Writer<Shape>::Sums;

// Multiplies the first kRows input rows of a tile's stages.
template <class Shape, int kRows>
class TileMultiplier {
 public:
  __device__ __forceinline__ TileMultiplier(const Call& call, Ring& ring, Sums<Shape>& sums)
      : call_(call), ring_(ring), sums_(sums) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kSlabs; ++i) readers_[i] = {call.stage, i / 2, i % 2};
  }

  __device__ __forceinline__ void Run(const uint8_t* stages, Cursor& cursor) {
    ForEachSum([](float& sum) { Pin(sum = 0); });
    const int count = CeilDiv(call_.stage.matrices.inputs, Shape::kInputs);
#pragma unroll 1
    for (int number = 0; number < count; ++number, cursor.Advance(call_.stages)) {
      ring_.full[cursor.slot].Await(cursor.parity);
      FenceAsyncUnits();
      const uint8_t* weights = stages + cursor.slot * call_.stage_bytes;
      const uint8_t* panels = weights + Shape::kWeightBytes;
      const uint8_t* scales = panels + Shape::kPanels * call_.panel_bytes;
      for (auto& reader : readers_) reader.LoadScale(scales);
      if constexpr (Shape::kFp8Inputs) {
#pragma unroll
        for (int slab = 0; slab < Shape::kSlabs; ++slab) AddFp8(slab, weights, panels);
        if (number == count - 1) ScaleByInputs(scales + Shape::kWeightScaleBytes);
      } else if constexpr (Shape::kAsStored) {
        AddStored(weights, panels);
      } else {
        AddDecoded(weights, panels);
      }
      held_slot_ = cursor.slot;
      // With few rows the products are done at once, and the loaders need the stage back.
      if constexpr (Shape::kFp8Inputs || Shape::kBlocksPerSm == 2 ||
                    (Shape::kAsStored && kRows <= 32))
        Drain();
    }
    Drain();
    ForEachSum([](float& sum) { Pin(sum); });
  }

 private:
  template <class Work>
  __device__ __forceinline__ void ForEachSum(Work work) {
#pragma unroll
    for (int i = 0; i < Shape::kSlabs * kRows / 2; ++i)
      work(sums_[i / (kRows / 2)][i % (kRows / 2)]);
  }

  __device__ __forceinline__ void Release() {
    if (held_slot_ >= 0) ring_.empty[held_slot_].ArriveForWarp();
    held_slot_ = -1;
  }

  __device__ __forceinline__ void Drain() {
    AwaitMultiplies<0>();
    Release();
  }

  // The 64 rows of a slab that this group of four warps has.
  static __device__ __forceinline__ uint64_t OwnRows(const uint8_t* weights) {
    return DescribeRows(SharedAddress(weights)) +
           FromLane(OwnPair() / 32, 0) * (Shape::kSlabBytes / 2 / kChunkBytes);
  }

  __device__ __forceinline__ void AddStored(const uint8_t* weights, const uint8_t* panel) {
    const uint64_t rows = OwnRows(weights);
    const uint64_t inputs = DescribeRows(SharedAddress(panel));
    BeginMultiplies();
#pragma unroll
    for (int i = 0; i < 4 * Shape::kSlabs; ++i) {
      const int slab = i % Shape::kSlabs;
      const int chunk = i / Shape::kSlabs * 2;
      Multiply<kRows>::template StartStored<16>(
          rows + slab * Shape::kSlabBytes / kChunkBytes + chunk, inputs + chunk, true, sums_[slab]);
    }
    CommitMultiplies();
    AwaitMultiplies<1>();
    Release();
  }

  // While one group of warps scales its sums, the other has the tensor cores.
  __device__ __forceinline__ void AddFp8(int slab, const uint8_t* weights, const uint8_t* panel) {
    const uint64_t rows = OwnRows(weights) + slab * Shape::kSlabBytes / kChunkBytes;
    const uint64_t inputs = DescribeRows(SharedAddress(panel));
    BeginMultiplies();
#pragma unroll
    for (int chunk = 0; chunk < 8; chunk += 2) {
      Multiply<kRows>::template StartStored<8>(rows + chunk, inputs + chunk, chunk > 0, unscaled_);
    }
    CommitMultiplies();
    AwaitMultiplies<0>();
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      Pin(unscaled_[i]);
      float& sum = sums_[slab][i];
      Pin(sum = fmaf(unscaled_[i], readers_[2 * slab + i / 2 % 2].Fp8Scale(), sum));
    }
  }

  __device__ __forceinline__ void ScaleByInputs(const uint8_t* input_scales) {
#pragma unroll
    for (int n = 0; n < kRows / 8; ++n) {
      const float2 scales = reinterpret_cast<const float2*>(input_scales)[4 * n + QuadLane()];
#pragma unroll
      for (int i = 0; i < 4 * Shape::kSlabs; ++i) {
        sums_[i / 4][4 * n + i % 4] *= i % 2 == 0 ? scales.x : scales.y;
      }
    }
  }

  // Decodes a part of the stage while the tensor cores multiply the part before.
  __device__ __forceinline__ void AddDecoded(const uint8_t* weights, const uint8_t* panels) {
    static_assert(Shape::kSlabs == 1);
    constexpr int kPartSteps = Shape::kBlocksPerSm == 2 ? 1 : Shape::kSteps / 2;
#pragma unroll
    for (int first_step = 0; first_step < Shape::kSteps; first_step += kPartSteps) {
      Pairs decoded[kPartSteps][2];
#pragma unroll
      for (int i = 0; i < 2 * kPartSteps; ++i) {
        Pairs& pairs = decoded[i / 2][i % 2] = readers_[i % 2].Decode(weights, first_step + i / 2);
        for (uint32_t& word : pairs.words) Pin(word);
      }
      BeginMultiplies();
      const uint64_t inputs =
          DescribeRows(SharedAddress(panels) + first_step / 2 * call_.panel_bytes);
#pragma unroll
      for (int i = 0; i < 2 * kPartSteps; ++i) {
        const int chunk = (2 * first_step + i) * 2 % 8;
        Multiply<kRows>::StartDecoded(decoded[i / 2][0], decoded[i / 2][1], i % 2 * 2,
                                      inputs + chunk, sums_[0]);
      }
      CommitMultiplies();
      AwaitMultiplies<1>();
      if (first_step == 0) Release();
    }
  }

  const Call& call_;
  Ring& ring_;
  Sums<Shape>& sums_;
  WeightReader<Shape> readers_[2 * Shape::kSlabs];
  float unscaled_[Shape::kFp8Inputs ? kRows / 2 : 1];
  int held_slot_ = -1;  // the stage that the tensor cores may still read
};

template <class Shape>
__device__ __forceinline__ void MultiplyTiles(const Call& call, const uint8_t* stages, Ring& ring) {
  Cursor cursor;
  while (true) {
    ring.full[cursor.slot].Await(cursor.parity);
    // Only the lane that will free the stage reads its tile. The shuffles also tell the compiler
    // that a warp does not diverge on it.
    PairTile tile;
    if (Lane() == 0) tile = ring.tiles[cursor.slot];
    for (int* field : {&tile.expert, &tile.first_row, &tile.rows, &tile.first_pair}) {
      *field = FromLane(*field, 0);
    }
    if (tile.rows == 0) return;
    const Writer<Shape> writer(call.stage, tile, tile.first_pair + Shape::kSlabs * OwnPair());
    Sums<Shape> sums;
    WithCoveringSize<Shape>(tile.rows * PlanesOf(call.stage), [&](auto size) {
      TileMultiplier<Shape, decltype(size)::value>(call, ring, sums).Run(stages, cursor);
    });
    writer.Write(sums);
    __syncwarp();
  }
}

}  // namespace moed::internal::hopper
