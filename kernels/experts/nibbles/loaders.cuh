// The warps that fill the ring, with weights, input rows and scales. Values past the end of a
// row are zeros. A row that does not exist is left as it was: it reaches only sums that are not
// stored.
#pragma once

#include "moed/kernels/experts/nibbles/pipeline.cuh"

namespace moed::internal::nibbles {

// Calls `prepare` for each tile. The function that it returns fills a stage and arrives at its
// barrier. A lone warp issues slowly, so that function must have little left to work out.
template <class Prepare>
__device__ __forceinline__ void FillStages(const Call& call, uint8_t* stages, Ring& ring,
                                           Prepare prepare) {
  Cursor cursor;
  ForEachTile(ring, [&](const UnitTile& tile, const uint32_t* sources) {
    const auto fill = prepare(tile, sources);
#pragma unroll 1
    for (int number = 0; number < call.tile_stages; ++number, cursor.Advance(call.stages)) {
      ring.empty[cursor.slot].Await(cursor.parity ^ 1);
      if (number == call.wanting_stage && threadIdx.x == kWeightLoader * kWarpSize)
        ring.wanted.Arrive();
      fill(number, stages + cursor.slot * call.stage_bytes, ring.full[cursor.slot]);
    }
  });
}

// Without a branch, so that the addresses of several copies can be worked out together.
__device__ __forceinline__ void StartCopyIf(bool wanted, uint32_t to, const void* from, int bytes) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0;"
      "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }" ::"r"(to),
      "l"(from), "r"(bytes), "r"(+wanted)
      : "memory");
}

// Copies chunks of rows that may lie anywhere.
class ChunkCopier {
 public:
  __device__ __forceinline__ ChunkCopier(const void* base, int row_bytes)
      : low_bits_((reinterpret_cast<uintptr_t>(base) | row_bytes) % kChunkBytes) {}

  // Calls `work` with a function that takes whether a chunk is wanted, its place and its origin,
  // and then arrives. The rows have `left` bytes from those origins on.
  template <class Work>
  __device__ __forceinline__ void CopyAndArrive(int left, Barrier& full, Work work) const {
    if (low_bits_ == 0 && left > 0) {
      work([](bool wanted, uint32_t to, const uint8_t* from) {
        StartCopyIf(wanted, to, from, kChunkBytes);
      });
    } else if (low_bits_ == 0) {
      work([](bool wanted, uint32_t to, const uint8_t* from) { StartCopyIf(wanted, to, from, 0); });
    } else {
      work([&](bool wanted, uint32_t to, const uint8_t* from) {
        if (wanted) CopyAny(to, from, left, low_bits_);
      });
    }
    if (low_bits_ % 4 == 0) return full.ArriveAfterCopies();
    full.Arrive();
  }

 private:
  static __device__ __noinline__ void CopyAny(uint32_t to, const uint8_t* from, int left,
                                              int low_bits) {
    if (low_bits % 4 == 0) {
#pragma unroll
      for (int at = 0; at < kChunkBytes; at += 4) {
        StartWordCopy(to + at, from + at, left - at);
      }
      return;
    }
    std::array<uint8_t, kChunkBytes> bytes;
#pragma unroll
    for (int at = 0; at < kChunkBytes; ++at) bytes[at] = at < left ? from[at] : 0;
    *static_cast<uint4*>(__cvta_shared_to_generic(to)) = BitCast<uint4>(bytes);
  }

  int low_bits_;
};

template <class Shape>
__device__ __forceinline__ void CopyWeights(const Call& call, uint8_t* stages, Ring& ring) {
  constexpr int kRowChunks = Shape::kRowBytes / kChunkBytes;
  constexpr int kRowsAtOnce = kWarpSize / kRowChunks;
  const Matrices& matrices = call.stage.matrices;
  const uint32_t row_bytes = matrices.inputs / 2;
  const ChunkCopier copier(matrices.values, row_bytes);
  const int byte = Lane() % kRowChunks * kChunkBytes;
  const int own_row = Lane() / kRowChunks;
  FillStages(call, stages, ring, [&](const UnitTile& tile, auto) {
    const uint8_t* matrix = Kept(static_cast<const uint8_t*>(matrices.values) +
                                 int64_t{tile.expert} * matrices.outputs * row_bytes);
    return [&, matrix](int number, uint8_t* stage, Barrier& full) {
      const int at = number * Shape::kRowBytes + byte;
      const uint8_t* from = Kept(matrix + at);
      copier.CopyAndArrive(row_bytes - at, full, [&](auto copy) {
#pragma unroll 1
        for (int unit = 0; unit < tile.units; ++unit) {
#pragma unroll
          for (int first = 0; first < kUnitRows; first += kRowsAtOnce) {
            const int row = first % 8 + own_row;
            const uint32_t output = call.steps.OutputAt(tile.first_unit + unit, first / 8, row);
            copy(output < matrices.outputs,
                 SharedAddress(stage) + unit * Shape::kUnitBytes +
                     first / 8 * 8 * Shape::kRowBytes + Swizzled<Shape::kRowBytes>(row, byte),
                 from + uint64_t{output} * row_bytes);
          }
        }
      });
    };
  });
}

// Hopper's copy engine takes a unit in one instruction.
template <class Shape>
__device__ __forceinline__ void MapWeights(const Call& call, uint8_t* stages, Ring& ring) {
  FillStages(call, stages, ring, [&](const UnitTile& tile, auto) {
    return [&](int number, uint8_t* stage, Barrier& full) {
      if (Lane() != 0) return full.Arrive();
      full.ArriveAndExpect(tile.units * Shape::kUnitBytes);
#pragma unroll 1
      for (int unit = 0; unit < tile.units; ++unit) {
        hopper::StartBoxCopy(
            stage + unit * Shape::kUnitBytes, call.weights,
            {number * Shape::kRowBytes, 8 * (tile.first_unit + unit), 0, 0, tile.expert}, full);
      }
    };
  });
}

template <class Shape>
__device__ __forceinline__ void LoadWeights(const Call& call, uint8_t* stages, Ring& ring) {
  if constexpr (hopper::kCompiling) {
    if (call.mapped) return MapWeights<Shape>(call, stages, ring);
  }
  if constexpr (!Shape::kWide) CopyWeights<Shape>(call, stages, ring);
}

// A wide shape's rows were arranged for it, and go into two swizzled panels as they are. A lane
// takes the same chunk of several rows in a row, and then of the next ones that no other lane has.
template <class Shape>
__device__ __forceinline__ void LoadInputs(const Call& call, uint8_t* stages, Ring& ring,
                                           int warp) {
  constexpr int kRowBytes = 2 * Shape::kInputs;
  constexpr int kRowChunks = kRowBytes / kChunkBytes;
  constexpr int kPitch = Shape::kWide ? 128 : kRowBytes;
  constexpr int kOwnRows = Shape::kWide ? 8 : 4;
  constexpr int kRowsAtOnce = Shape::kInputLoaders * kOwnRows * kWarpSize / kRowChunks;
  const int span = Lane() / 16;
  const int step = Lane() / 4 % kRunSteps;
  const int chunk = Shape::kWide ? Lane() % kRowChunks : (4 * span + QuadLane()) * kRunSteps + step;
  const int own_first = (warp * kWarpSize + Lane()) / kRowChunks * kOwnRows;
  uint32_t places[kOwnRows];
#pragma unroll
  for (int row = 0; row < kOwnRows; ++row) {
    places[row] = Kept<uint32_t>(Shape::kWide ? chunk / 8 * call.staged_rows * kPitch +
                                                    Swizzled<kPitch>(row, chunk % 8 * kChunkBytes)
                                              : InputPlace(row, span, step, QuadLane()));
  }
  const uint32_t row_bytes = call.input_row_bytes;
  // Arranged rows are aligned, and padded to whole spans.
  const ChunkCopier copier =
      Shape::kWide ? ChunkCopier(nullptr, 0) : ChunkCopier(call.inputs, row_bytes);
  FillStages(call, stages, ring, [&](const UnitTile& tile, const uint32_t* sources) {
    const int rows = Kept(tile.rows * PlanesOf(call.stage));
    return [&, sources, rows](int number, uint8_t* stage, Barrier& full) {
      const int at = number * kRowBytes + chunk * kChunkBytes;
      copier.CopyAndArrive(Shape::kWide ? kChunkBytes : row_bytes - at, full, [&](auto copy) {
        const int versions = Shape::Format::kGeneral && call.version_bytes != 0 ? 2 : 1;
#pragma unroll 1
        for (int version = 0; version < versions; ++version) {
          const uint8_t* from = Kept(call.inputs + version * call.version_bytes + at);
          const uint32_t to =
              SharedAddress(stage) + call.inputs_offset + version * call.staged_rows * kRowBytes;
#pragma unroll 1
          for (int first = own_first; first < rows; first += kRowsAtOnce) {
            const auto own = BitCast<std::array<uint32_t, kOwnRows>>(
                *reinterpret_cast<const std::array<uint4, kOwnRows / 4>*>(sources + first));
            const uint32_t start = Kept(to + first * kPitch);
#pragma unroll
            for (int row = 0; row < kOwnRows; ++row) {
              // All SMs may want the same few rows, and L2 serves a line to one at a time.
              copy(Shape::kWide || row == 0 || first + row < rows, start + places[row],
                   from + uint64_t{own[row]} * row_bytes);
            }
          }
        }
      });
    };
  });
}

// A lane takes one row of each unit. Those are a multiple of 16 rows apart, so they all lie alike
// among the chunks. The first chunk may start before a misaligned tensor, but never in another
// page.
class WindowLoader {
 public:
  __device__ __forceinline__ WindowLoader(const Call& call, const Windows& windows,
                                          const UnitTile& tile)
      : windows_(windows), unit_bytes_(8 * call.steps.within * windows.row_bytes) {
    const int outputs = call.stage.matrices.outputs;
    const int output = call.steps.OutputAt(tile.first_unit, Lane() / 8, Lane() % 8);
    row_ = Kept(windows.base + (int64_t{tile.expert} * outputs + output) * windows.row_bytes);
    units_ = Kept(min(tile.units, CeilDiv(outputs - output, 8 * call.steps.within)));
  }

  __device__ __forceinline__ void Start(uint32_t first_group, uint32_t stage) const {
    const int skipped = first_group * windows_.group_bytes;
    const int lead = Misalignment(row_ + skipped);
#pragma unroll 1
    for (int at = -lead; at < windows_.needed_bytes; at += kChunkBytes) {
      const uint8_t* from = Kept(row_ + (skipped + at));
      const uint32_t to = Kept(stage + windows_.offset + Lane() * windows_.bytes);
      const uint32_t low_bits = reinterpret_cast<uintptr_t>(from);
      const int left = windows_.row_bytes - skipped - at;
      const auto copy = [&](int bytes) {
#pragma unroll
        for (uint32_t unit = 0; unit < kMostUnits; ++unit) {
          StartCopyIf(static_cast<int>(unit) < units_,
                      to + unit * kUnitRows * windows_.bytes +
                          ((low_bits + unit * unit_bytes_) & (windows_.bytes - 1)),
                      from + uint64_t{unit} * unit_bytes_, bytes);
        }
      };
      // A size that is known here saves most of a copy's instructions.
      if (left >= kChunkBytes) {
        copy(kChunkBytes);
      } else {
        copy(max(left, 0));
      }
    }
  }

 private:
  const Windows& windows_;
  uint32_t unit_bytes_;
  const uint8_t* row_;
  int units_;
};

template <class Shape>
__device__ __forceinline__ void LoadScales(const Call& call, uint8_t* stages, Ring& ring) {
  FillStages(call, stages, ring, [&](const UnitTile& tile, auto) {
    return [&call, scales = WindowLoader(call, call.scales, tile),
            zero_points = WindowLoader(call, call.zero_points, tile)](int number, uint8_t* stage,
                                                                      Barrier& full) {
      const uint32_t first_group = call.group_runs.Quotient(number * (Shape::kInputs / kRunInputs));
      scales.Start(first_group, SharedAddress(stage));
      if constexpr (Shape::Format::kGeneral) zero_points.Start(first_group, SharedAddress(stage));
      full.ArriveAfterCopies();
    };
  });
}

}  // namespace moed::internal::nibbles
