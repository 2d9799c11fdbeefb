#pragma once

#include "moed/kernels/experts/nibbles/pipeline.cuh"

namespace moed::internal::nibbles {

__device__ __forceinline__ Pairs ChunkAt(uint32_t address) {
  return BitCast<Pairs>(SharedAt<uint4>(address));
}

// This thread's row of each quarter. The two quads that read together must reach different banks.
template <class Shape>
__device__ __forceinline__ int OwnRow() {
  const int quad = Lane() / 4;
  return Shape::kSpans == 1 ? quad : quad / 2 + quad % 2 * 4;
}

template <class Format>
struct Run {
  __device__ __forceinline__ void Decode(int step, Pairs* to) const {
    Format::Decode(codes.words[step], step, scale, to);
  }

  Pairs codes;
  typename Format::Scale scale;
};

// Finds a thread's runs in any stage of a tile.
template <class Shape>
class RunReader {
 public:
  using Format = typename Shape::Format;

  // `sheets` counts those of the earlier tiles.
  __device__ __forceinline__ RunReader(const Call& call, uint32_t stages, uint32_t sheets,
                                       const UnitTile& tile, int unit, int first_pair)
      : call_(call), sheets_(sheets) {
    const uint32_t row = unit * kUnitRows + 8 * first_pair + OwnRow<Shape>();
    codes_ = Kept(Swizzled<Shape::kRowBytes>(row, QuadLane() * kChunkBytes));
    scales_ = Kept(stages + call.scales.Place(row));
    zero_points_ = stages + call.zero_points.Place(row);
#pragma unroll
    for (int i = 0; i < 2 * Shape::kOwnPairs; ++i) {
      const uint32_t output = call.steps.OutputAt(tile.first_unit + unit,
                                                  first_pair + i / 2 + i % 2 * 2, OwnRow<Shape>());
      const uint32_t stack_row =
          static_cast<uint32_t>(tile.expert) * call.stage.matrices.outputs + output;
      scale_starts_[i] = Kept(call.scales.LowBits(stack_row));
      zero_point_starts_[i] = call.zero_points.LowBits(stack_row);
    }
  }

  // `pair` counts from the thread's first.
  __device__ __forceinline__ Run<Format> Read(uint32_t stage, uint32_t number, int span, int pair,
                                              int half) const {
    const uint32_t run = (number * Shape::kSpans + span) * 4 + QuadLane();
    const uint32_t group =
        Format::kGeneral ? call_.group_runs.Quotient(run) : run >> call_.group_shift;
    const int rows = 8 * (pair + 2 * half);
    const uint32_t sheet = call_.SheetOffset(sheets_ + (number >> call_.sheet_shift));
    const auto locate = [&](const Windows& windows, uint32_t first, const uint32_t* starts) {
      return WindowBytes{sheet + rows * windows.bytes + first, windows.bytes - 1,
                         starts[2 * pair + half] + group * windows.group_bytes};
    };
    return {ChunkAt(stage + (codes_ ^ span * 4 * kChunkBytes) + rows * Shape::kRowBytes),
            Format::Read({locate(call_.scales, scales_, scale_starts_),
                          locate(call_.zero_points, zero_points_, zero_point_starts_),
                          call_.zero_points.base != nullptr, call_.stage.matrices.scale_dtype})};
  }

 private:
  const Call& call_;
  uint32_t sheets_;
  // Where the thread's first row has these in a stage or a sheet.
  uint32_t codes_;
  uint32_t scales_;
  uint32_t zero_points_;
  // The low bits of each row's address in global memory.
  uint32_t scale_starts_[2 * Shape::kOwnPairs];
  uint32_t zero_point_starts_[2 * Shape::kOwnPairs];
};

}  // namespace moed::internal::nibbles
