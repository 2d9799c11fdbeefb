// Brings a tile's weights, inputs and scales into shared memory, a stage at a time. Values past the
// end of a row are zeros. A row that does not exist is left as it was: it reaches only sums that
// are not stored.
#pragma once

#include <array>
#include <type_traits>

#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/experts/tile.cuh"

namespace moed::internal {

// Where a byte of a row lies when each row's chunks are permuted by its number, so that a column of
// chunks covers all banks. Hopper's copy engine and tensor cores know the same layout.
template <int kRowBytes>
__device__ __forceinline__ uint32_t Swizzled(uint32_t row, uint32_t byte) {
  constexpr int kTwists = std::min(kRowBytes / kChunkBytes, 8);
  return row * kRowBytes + (byte ^ row / (8 / kTwists) % kTwists * kChunkBytes);
}

// One stage of kRows rows.
template <int kRowCount, int kBits, int kSteps>
struct StagedRows {
  static constexpr int kRows = kRowCount;
  static constexpr int kRowBytes = kSteps * kStepInputs * kBits / 8;
  static constexpr int kRowChunks = kRowBytes / kChunkBytes;

  __device__ __forceinline__ uint8_t* At(int row, int byte) {
    return bytes + Swizzled<kRowBytes>(row, byte);
  }
  // The row of this lane's quad, of the eight from `first` on.
  __device__ __forceinline__ auto QuadRow(int first) const {
    return [rows = bytes + first * kRowBytes](uint32_t byte) {
      return rows + Swizzled<kRowBytes>(Lane() / 4, byte);
    };
  }

  alignas(128) uint8_t bytes[kRows * kRowBytes];
};

// Reads `bytes` of the chunk, and fills the rest with zeros.
__device__ __forceinline__ void StartCopy(void* shared, const void* global, int bytes) {
  const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(global),
               "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's commits but the last kPending.
template <int kPending>
__device__ __forceinline__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Rows in global memory. A unit is one value, or a byte of two.
struct GlobalRows {
  const uint8_t* base;
  int64_t row_stride;  // in bytes
  int unit_stride;     // in bytes
  int row_bytes;       // of values
};

template <class Unit>
__device__ __noinline__ uint4 GatherChunk(const uint8_t* first, int stride, int bytes) {
  std::array<Unit, kChunkBytes / sizeof(Unit)> units;
#pragma unroll
  for (int i = 0; i < kChunkBytes / static_cast<int>(sizeof(Unit)); ++i) {
    const bool inside = i * static_cast<int>(sizeof(Unit)) < bytes;
    units[i] = inside ? __ldg(reinterpret_cast<const Unit*>(first + int64_t{i} * stride)) : 0;
  }
  return BitCast<uint4>(units);
}

// Copies the same rows of each stage. Rows that are contiguous and aligned go in asynchronous
// chunks, with consecutive threads along a row. Others are gathered a value at a time, with
// consecutive threads on consecutive rows, which suits a transposed matrix.
template <class Staged, int kThreads, class Unit>
class RowCopier {
 public:
  // `row_at` gives the global row behind a staged one, or -1.
  template <class RowAt>
  __device__ __forceinline__ RowCopier(const GlobalRows& from, RowAt row_at)
      : from_(from),
        direct_(from.unit_stride == sizeof(Unit) &&
                AlignedTo16(from.row_stride | from.row_bytes, from.base)) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = direct_ ? DirectRow(i) : threadIdx.x % Staged::kRows;
      rows_[i] = row < Staged::kRows && (direct_ || i == 0) ? row_at(row) : kNoRow;
    }
  }

  __device__ __forceinline__ void Start(int stage, Staged& to) const {
    if (!direct_) return Gather(stage, to);
    const int byte = threadIdx.x % Staged::kRowChunks * kChunkBytes;
    const int at = stage * Staged::kRowBytes + byte;
    const bool inside = at < from_.row_bytes;
    const uint8_t* first = from_.base + (inside ? at : 0);
    const auto stride = static_cast<uint32_t>(from_.row_stride);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (rows_[i] == kNoRow) continue;
      StartCopy(to.At(DirectRow(i), byte), first + uint64_t{rows_[i]} * stride,
                inside ? kChunkBytes : 0);
    }
  }

 private:
  static constexpr uint32_t kNoRow = UINT32_MAX;
  static constexpr int kRowsAtOnce = kThreads / Staged::kRowChunks;
  static constexpr int kCopies = CeilDiv(Staged::kRows, kRowsAtOnce);
  static_assert(kThreads % Staged::kRowChunks == 0 && kThreads % Staged::kRows == 0);

  static __device__ __forceinline__ int DirectRow(int copy) {
    return threadIdx.x / Staged::kRowChunks + copy * kRowsAtOnce;
  }

  __device__ __forceinline__ void Gather(int stage, Staged& to) const {
    if (rows_[0] == kNoRow) return;
    const uint8_t* row = from_.base + rows_[0] * from_.row_stride;
#pragma unroll 1
    for (int byte = threadIdx.x / Staged::kRows * kChunkBytes; byte < Staged::kRowBytes;
         byte += kThreads / Staged::kRows * kChunkBytes) {
      const int at = stage * Staged::kRowBytes + byte;
      *reinterpret_cast<uint4*>(to.At(threadIdx.x % Staged::kRows, byte)) =
          GatherChunk<Unit>(row + at / static_cast<int64_t>(sizeof(Unit)) * from_.unit_stride,
                            from_.unit_stride, from_.row_bytes - at);
    }
  }

  GlobalRows from_;
  bool direct_;
  uint32_t rows_[kCopies];
};

template <int kBits>
using UnitOf =
    std::conditional_t<kBits == 32, uint32_t, std::conditional_t<kBits == 16, uint16_t, uint8_t>>;

template <int kBits>
__device__ __forceinline__ GlobalRows WeightRowsOf(const Matrices& matrices, int expert) {
  constexpr int kUnit = sizeof(UnitOf<kBits>);
  const int row_bytes = matrices.inputs * kBits / 8;
  const uint8_t* base =
      static_cast<const uint8_t*>(matrices.values) + int64_t{expert} * matrices.outputs * row_bytes;
  if (matrices.transposed) return {base, kUnit, matrices.outputs * kUnit, row_bytes};
  return {base, row_bytes, kUnit, row_bytes};
}

__device__ __forceinline__ GlobalRows InputRowsOf(const Operand& source) {
  const bool split = source.dtype != DType::kBF16;
  const int row_bytes = (split ? source.PlanePitch() : source.width) * 2;
  return {static_cast<const uint8_t*>(split ? source.planes : source.values), row_bytes, 2,
          row_bytes};
}

// Rows of scales have no useful alignment, so a stage's scales pass through registers: Load starts
// to read them, and Store comes after the stage before has been multiplied.
template <class Shape>
class ScaleCopier {
 public:
  using Format = typename Shape::Format;
  using Staged = uint32_t[Shape::kSteps][Format::kScaled ? Shape::kOutputs : 1];

  __device__ __forceinline__ ScaleCopier(const ProjectStage& stage, const Tile& tile)
      : matrices_(stage.matrices),
        expert_(tile.expert),
        output_(OutputAt<Shape::kOutputs>(stage, tile, threadIdx.x % Shape::kOutputs)) {}

  __device__ __forceinline__ void Load(int stage) {
    if constexpr (Format::kScaled) {
#pragma unroll
      for (int i = 0; i < kOwnSteps; ++i) {
        const int step = stage * Shape::kSteps + FirstStep() + i;
        const bool inside = output_ >= 0 && step * kStepInputs < matrices_.inputs;
        stored_[i] =
            inside ? Format::Scales(matrices_, expert_, output_)[step / Format::kScaleSteps] : 0;
      }
    }
  }

  __device__ __forceinline__ void Store(Staged& to) const {
    if constexpr (Format::kScaled) {
#pragma unroll
      for (int i = 0; i < kOwnSteps; ++i) {
        to[FirstStep() + i][threadIdx.x % Shape::kOutputs] = Format::ScalePair(stored_[i]);
      }
    }
  }

 private:
  static constexpr int kOwnSteps = CeilDiv(Shape::kSteps * Shape::kOutputs, Shape::kThreads);
  static_assert(!Format::kScaled || Shape::kSteps * Shape::kOutputs % Shape::kThreads == 0);

  static __device__ __forceinline__ int FirstStep() {
    return threadIdx.x / Shape::kOutputs * kOwnSteps;
  }

  const Matrices& matrices_;
  int expert_;
  int output_;
  uint32_t stored_[kOwnSteps];
};

}  // namespace moed::internal
