// The warps that fill the ring, with weights, input rows and scales. Values past the end of a
// row are zeros. A row that does not exist is left as it was: it reaches only sums that are not
// stored.
#pragma once

#include "moed/kernels/experts/nibbles/pipeline.cuh"

namespace moed::internal::nibbles {

// Calls `prepare` for each tile. The function that it returns fills a stage and arrives at its
// barrier. A lone warp issues slowly, so that function must have little left to work out.
template <class Prepare>
__device__ __forceinline__ void FillStages(const Call& call, Ring& ring, Prepare prepare) {
  Cursor cursor;
  ForEachTile(ring, [&](const UnitTile& tile, const uint32_t* sources) {
    const auto fill = prepare(tile, sources);
#pragma unroll 1
    for (int number = 0; number < call.tile_stages; ++number, cursor.Advance(call.stages)) {
      ring.empty[cursor.slot].Await(cursor.parity ^ 1);
      if (number == call.wanting_stage && threadIdx.x == kWeightLoader * kWarpSize)
        ring.wanted.Arrive();
      fill(number, cursor);
    }
  });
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
  FillStages(call, ring, [&](const UnitTile& tile, auto) {
    const uint8_t* matrix = Kept(static_cast<const uint8_t*>(matrices.values) +
                                 int64_t{tile.expert} * matrices.outputs * row_bytes);
    return [&, matrix](int number, const Cursor& cursor) {
      const uint32_t stage = SharedAddress(stages) + cursor.slot * call.stage_bytes;
      const int at = number * Shape::kRowBytes + byte;
      const uint8_t* from = Kept(matrix + at);
      copier.CopyAndArrive(row_bytes - at, ring.full[cursor.slot], [&](auto copy) {
#pragma unroll 1
        for (int unit = 0; unit < tile.units; ++unit) {
#pragma unroll
          for (int first = 0; first < kUnitRows; first += kRowsAtOnce) {
            const int row = first % 8 + own_row;
            const uint32_t output = call.steps.OutputAt(tile.first_unit + unit, first / 8, row);
            copy(output < matrices.outputs,
                 stage + unit * Shape::kUnitBytes + first / 8 * 8 * Shape::kRowBytes +
                     Swizzled<Shape::kRowBytes>(row, byte),
                 from + uint64_t{output} * row_bytes);
          }
        }
      });
    };
  });
}

// Hopper's copy engine takes a unit in one instruction. Memory is faster when a row's pieces are
// asked for two at a time, so an even stage may also start the next one's.
template <class Shape>
__device__ __forceinline__ void MapWeights(const Call& call, uint8_t* stages, Ring& ring) {
  const bool paired = !Shape::kWide && call.paired;
  FillStages(call, ring, [&](const UnitTile& tile, auto) {
    return [&](int number, const Cursor& cursor) {
      Barrier& full = ring.full[cursor.slot];
      hopper::ChooseLane() ? full.ArriveAndExpect(tile.units * Shape::kUnitBytes) : full.Arrive();
      if (paired && number % 2 != 0) return;
      const auto start = [&](int unit, int piece, int slot, bool once) {
        hopper::StartBoxCopy(
            stages + slot * call.stage_bytes + unit * Shape::kUnitBytes, call.weights,
            {piece * Shape::kRowBytes, 8 * (tile.first_unit + unit), 0, 0, tile.expert},
            ring.full[slot], once);
      };
      const auto for_each_unit = [&](auto work) {
        if (!hopper::ChooseLane()) return;
#pragma unroll 1
        for (int unit = 0; unit < tile.units; ++unit) work(unit);
      };
      if (paired && number + 1 < call.tile_stages) {
        Cursor next = cursor;
        next.Advance(call.stages);
        // The whole warp waits, which keeps the copies' operands in uniform registers.
        ring.empty[next.slot].Await(next.parity ^ 1);
        for_each_unit([&](int unit) {
          start(unit, number, cursor.slot, /*once=*/true);
          start(unit, number + 1, next.slot, /*once=*/true);
        });
      } else if (!Shape::kWide && call.whole_lines) {
        for_each_unit([&](int unit) { start(unit, number, cursor.slot, /*once=*/true); });
      } else {
        for_each_unit([&](int unit) { start(unit, number, cursor.slot, /*once=*/false); });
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
  FillStages(call, ring, [&](const UnitTile& tile, const uint32_t* sources) {
    const int rows = Kept(tile.rows * PlanesOf(call.stage));
    return [&, sources, rows](int number, const Cursor& cursor) {
      const uint32_t stage = SharedAddress(stages) + cursor.slot * call.stage_bytes;
      Barrier& full = ring.full[cursor.slot];
      const int at = number * kRowBytes + chunk * kChunkBytes;
      copier.CopyAndArrive(Shape::kWide ? kChunkBytes : row_bytes - at, full, [&](auto copy) {
        const int versions = Shape::Format::kGeneral && call.version_bytes != 0 ? 2 : 1;
#pragma unroll 1
        for (int version = 0; version < versions; ++version) {
          const uint8_t* from = Kept(call.inputs + version * call.version_bytes + at);
          const uint32_t to = stage + call.inputs_offset + version * call.staged_rows * kRowBytes;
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

// Neighbouring lanes take the chunks of a window, so that they ask memory for it once. Each takes
// the same row of every unit. Those are a multiple of 16 rows apart, so they all lie alike among
// the chunks. The first chunk may start before a misaligned tensor, but never in another page.
__device__ __forceinline__ void StartWindows(const Call& call, const Windows& windows,
                                             const UnitTile& tile, uint32_t first_group,
                                             uint32_t sheet) {
  const int outputs = call.stage.matrices.outputs;
  const int unit_outputs = 8 * call.steps.within;
  const uint32_t unit_bytes = unit_outputs * windows.row_bytes;
  const int skipped = first_group * windows.group_bytes;
  const uint8_t* matrix = windows.base + int64_t{tile.expert} * outputs * windows.row_bytes;
#pragma unroll 1
  for (int row = Lane() >> windows.chunk_shift; row < kUnitRows;
       row += kWarpSize >> windows.chunk_shift) {
    const int output = call.steps.OutputAt(tile.first_unit, row / 8, row % 8);
    const uint8_t* wanted = matrix + uint64_t{windows.row_bytes} * output + skipped;
    const int at = (Lane() * kChunkBytes & (windows.bytes - 1)) - Misalignment(wanted);
    const int left = windows.row_bytes - skipped - at;
    const int rows_left =
        Kept(at < windows.needed_bytes ? min(outputs - output, tile.units * unit_outputs) : 0);
    const uint8_t* from = Kept(wanted + at);
    const uint32_t to = Kept(sheet + windows.Place(row));
    const uint32_t low_bits = reinterpret_cast<uintptr_t>(from);
    const auto copy = [&](int bytes) {
#pragma unroll
      for (uint32_t unit = 0; unit < kMostUnits; ++unit) {
        StartCopyIf(static_cast<int>(unit) * unit_outputs < rows_left,
                    (to + unit * kUnitRows * windows.bytes) ^
                        ((low_bits + unit * unit_bytes) & (windows.bytes - 1)),
                    from + uint64_t{unit} * unit_bytes, bytes);
      }
    };
    // A size that is known here saves most of a copy's instructions.
    if (__all_sync(kAllLanes, rows_left <= 0 || left >= kChunkBytes)) {
      copy(kChunkBytes);
    } else {
      copy(max(min(left, kChunkBytes), 0));
    }
  }
}

// A sheet comes with the first stage that needs it, and replaces the sheet before the last.
template <class Shape>
__device__ __forceinline__ void LoadScales(const Call& call, uint8_t* stages, Ring& ring) {
  uint32_t sheets = 0;
  int since_last = kMostStages;
  FillStages(call, ring, [&](const UnitTile& tile, auto) {
    return [&](int number, const Cursor& cursor) {
      if ((number & ((1 << call.sheet_shift) - 1)) == 0) {
        // The replaced sheet's last stage may still be in the ring.
        if (since_last + 1 < call.stages) {
          const Cursor reader = cursor.Earlier(since_last + 1, call.stages);
          ring.empty[reader.slot].Await(reader.parity);
        }
        since_last = 0;
        const uint32_t sheet = SharedAddress(stages) + call.SheetOffset(sheets++);
        const uint32_t group = call.group_runs.Quotient(number * (Shape::kInputs / kRunInputs));
        StartWindows(call, call.scales, tile, group, sheet);
        if (Shape::Format::kGeneral && call.zero_points.base != nullptr) {
          StartWindows(call, call.zero_points, tile, group, sheet);
        }
      }
      ++since_last;
      ring.full[cursor.slot].ArriveAfterCopies();
    };
  });
}

}  // namespace moed::internal::nibbles
