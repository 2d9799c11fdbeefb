// The warps that empty the ring. Both shapes add a sum's terms in the same order, so a token's bits
// do not depend on its batch.
#pragma once

#include "moed/kernels/experts/hopper/multiply.cuh"
#include "moed/kernels/experts/nibbles/run_reader.cuh"

namespace moed::internal::nibbles {

template <class Shape>
using Writer = PairWriter<typename Shape::Format, Shape::kOwnPairs, Shape::kMostInputRows>;

// From the gate's version of the staged input rows to up's.
template <class Shape>
__device__ __forceinline__ int UpOffset(const Call& call) {
  if (!Shape::Format::kGeneral || call.version_bytes == 0) return 0;
  return call.staged_rows * 2 * Shape::kInputs;
}

// Multiplies a span of a pair by the first kRows input rows. With kOrdered, each of the pair's rows
// meets its own version of them while the other counts as zeros.
template <class Format, int kRows, bool kOrdered>
__device__ __forceinline__ void AddSpan(const Run<Format> (&runs)[2], int span, uint32_t inputs,
                                        uint32_t own_chunk, int up_offset, float* sums) {
#pragma unroll
  for (int step = 0; step < kRunSteps; ++step) {
    Pairs decoded[2][Format::kTerms];
#pragma unroll
    for (int half = 0; half < 2; ++half) runs[half].Decode(step, decoded[half]);
    const uint32_t own = inputs + (own_chunk ^ InputPlace(0, 0, step % 2, 0));
#pragma unroll
    for (int i = 0; i < kRows / 8 * (kOrdered ? 2 : 1); ++i) {
      const int n = i % (kRows / 8);
      const bool up = i != n;
      const Pairs values =
          ChunkAt(own + (up ? up_offset : 0) + InputPlace(8 * n, span, step / 2 * 2, 0));
#pragma unroll
      for (int j = 0; j < 2 * Format::kTerms; ++j) {
        MultiplyAdd(up ? Pairs() : decoded[0][j / 2], kOrdered && !up ? Pairs() : decoded[1][j / 2],
                    values, j % 2 * 2, sums + 4 * n);
      }
    }
  }
}

template <class Shape, int kRows, bool kOrdered>
__device__ __forceinline__ void MultiplyNarrow(const Call& call, const RunReader<Shape>& reader,
                                               uint32_t stages, Ring& ring, Cursor& cursor,
                                               float* sums) {
  using Format = typename Shape::Format;
  const uint32_t own_chunk = Kept(InputPlace(Lane() / 4, 0, 0, QuadLane()));
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) sums[i] = 0;
#pragma unroll 1
  for (int number = 0; number < call.tile_stages; ++number, cursor.Advance(call.stages)) {
    ring.full[cursor.slot].Await(cursor.parity);
    const uint32_t stage = stages + cursor.slot * call.stage_bytes;
    // Large sizes would outgrow the instruction cache.
#pragma unroll(kRows* Format::kTerms <= 16 ? Shape::kSpans : 1)
    for (int span = 0; span < Shape::kSpans; ++span) {
      const Run<Format> runs[] = {reader.Read(stage, number, span, 0, 0),
                                  reader.Read(stage, number, span, 0, 1)};
      AddSpan<Format, kRows, kOrdered>(runs, span, stage + call.inputs_offset, own_chunk,
                                       UpOffset<Shape>(call), sums);
    }
    ring.empty[cursor.slot].Arrive();
  }
  // Left unset, the others would keep their registers all through the loop.
#pragma unroll
  for (int i = kRows / 2; i < Shape::kMostInputRows / 2; ++i) sums[i] = 0;
}

// Decodes a part of the stage while the tensor cores multiply the part before. A multiplication
// takes the same half of both pairs, since that half may have its own version of the inputs.
template <class Shape, int kRows>
__device__ __forceinline__ void MultiplyWide(const Call& call, const RunReader<Shape>& reader,
                                             uint32_t stages, Ring& ring, Cursor& cursor,
                                             typename Writer<Shape>::Sums& of_halves) {
  using Format = typename Shape::Format;
  constexpr int kTerms = Format::kTerms;
  constexpr int kParts = 2 * kRunSteps * kTerms;  // each is 16 inputs of one term, for both halves
  Run<Format> runs[2][2];
  Pairs decoded[2][2][2];  // for two parts
  const auto decode = [&](int part) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Pairs terms[kTerms];
      runs[i / 2][i % 2].Decode(part / (2 * kTerms), terms);
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        hopper::Pin(decoded[part % 2][i / 2][i % 2].words[word] =
                        terms[part / 2 % kTerms].words[part % 2 * 2 + word]);
      }
    }
  };
  const auto open_stage = [&](int number) {
    ring.full[cursor.slot].Await(cursor.parity);
    FenceAsyncUnits();
    const uint32_t stage = stages + cursor.slot * call.stage_bytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) runs[i / 2][i % 2] = reader.Read(stage, number, 0, i % 2, i / 2);
    decode(0);
  };
#pragma unroll
  for (int i = 0; i < kRows; ++i) hopper::Pin(of_halves[i % 2][i / 2] = 0);
  open_stage(0);
#pragma unroll 1
  for (int number = 0; number < call.tile_stages; ++number) {
    const int slot = cursor.slot;
    const uint32_t inputs = stages + slot * call.stage_bytes + call.inputs_offset;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part > 0) decode(part);
      hopper::BeginMultiplies();
      const int step = part / (2 * kTerms);
      const uint64_t panel = hopper::DescribeRows(inputs + step / 2 * call.staged_rows * 128);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int chunk =
            step % 2 * 4 + part % 2 * 2 + half * (UpOffset<Shape>(call) / kChunkBytes);
        const auto& rows = decoded[part % 2][half];
        hopper::Multiply<kRows>::StartDecoded(rows[0], rows[1], 0, panel + chunk, of_halves[half]);
      }
      hopper::CommitMultiplies();
      hopper::AwaitMultiplies<1>();
    }
    // The last stage is opened again in vain, since a branch here would make the compiler wait
    // after every multiplication. So would any that were still under way at the loop's end.
    if (number + 1 < call.tile_stages) cursor.Advance(call.stages);
    open_stage(min(number + 1, call.tile_stages - 1));
    hopper::AwaitMultiplies<0>();
    ring.empty[slot].Arrive();
  }
  cursor.Advance(call.stages);
#pragma unroll
  for (int i = 0; i < kRows; ++i) hopper::Pin(of_halves[i % 2][i / 2]);
}

// `warp` counts from the first multiplying one.
template <class Shape>
__device__ __forceinline__ void MultiplyTiles(const Call& call, uint32_t stages, Ring& ring,
                                              int warp) {
  const int unit = warp / Shape::kUnitWarps;
  const int pair = warp % Shape::kUnitWarps;
  Cursor cursor;
  uint32_t sheets = 0;
  ForEachTile(ring, [&](const UnitTile& tile, auto) {
    const uint32_t earlier_sheets = sheets;
    sheets += call.tile_sheets;
    // Hopper's multiplications need all four warps of a group.
    if (unit >= (Shape::kWide ? RoundUp(tile.units, 4) : tile.units)) {
#pragma unroll 1
      for (int number = 0; number < call.tile_stages; ++number, cursor.Advance(call.stages)) {
        ring.full[cursor.slot].Await(cursor.parity);
        ring.empty[cursor.slot].Arrive();
      }
      return;
    }
    const RunReader<Shape> reader(call, stages, earlier_sheets, tile, min(unit, tile.units - 1),
                                  pair);
    const Writer<Shape> writer(call.stage, tile,
                               2 * (8 * (tile.first_unit + unit) + OwnRow<Shape>()) + pair);
    typename Writer<Shape>::Sums sums;
    WithCoveringSize<Shape>(tile.rows * PlanesOf(call.stage), [&](auto size) {
      constexpr int kRows = decltype(size)::value;
      if constexpr (Shape::kWide) {
        MultiplyWide<Shape, kRows>(call, reader, stages, ring, cursor, sums);
      } else if (UpOffset<Shape>(call) == 0) {
        MultiplyNarrow<Shape, kRows, false>(call, reader, stages, ring, cursor, sums[0]);
      } else {
        MultiplyNarrow<Shape, kRows, Shape::Format::kGeneral>(call, reader, stages, ring, cursor,
                                                              sums[0]);
      }
    });
    if constexpr (Shape::kWide) {
#pragma unroll
      for (int i = 0; i < Shape::kMostInputRows / 4; ++i) {
        const float second_gate = sums[0][i / 2 * 4 + 2 + i % 2];
        sums[0][i / 2 * 4 + 2 + i % 2] = sums[1][i / 2 * 4 + i % 2];
        sums[1][i / 2 * 4 + i % 2] = second_gate;
      }
    }
    if (unit < tile.units) writer.Write(sums);
  });
}

}  // namespace moed::internal::nibbles
