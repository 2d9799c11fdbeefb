// Brings a tile's weights, inputs and scales into shared memory, a stage at a time. Values past the
// end of a row are zeros. A row that does not exist is left as it was: it reaches only sums that
// are not stored.
#pragma once

#include <array>
#include <type_traits>

#include "moed/kernels/core/cuda/kept.cuh"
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

  static __device__ __forceinline__ uint32_t Place(uint32_t row, uint32_t byte) {
    return Swizzled<kRowBytes>(row, byte);
  }

  __device__ __forceinline__ uint8_t* At(int row, int byte) { return bytes + Place(row, byte); }
  // The row of this lane's quad, of the eight from `first` on.
  __device__ __forceinline__ auto QuadRow(int first) const {
    return [rows = bytes + first * kRowBytes](uint32_t byte) {
      return rows + Place(Lane() / 4, byte);
    };
  }

  alignas(128) uint8_t bytes[kRows * kRowBytes];
};

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Reads `bytes` of the chunk, and fills the rest with zeros. It has no branch, so that the
// addresses of several copies can be worked out together.
__device__ __forceinline__ void StartCopyIf(bool wanted, uint32_t to, const void* from, int bytes) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0;"
      "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }" ::"r"(to),
      "l"(from), "r"(bytes), "r"(+wanted)
      : "memory");
}

__device__ __forceinline__ void StartCopy(uint32_t to, const void* from, int bytes) {
  StartCopyIf(true, to, from, bytes);
}

// Reads up to four of the `left` bytes at `from`, and fills the rest of the word with zeros.
__device__ __forceinline__ void StartWordCopy(uint32_t to, const uint8_t* from, int left) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(max(min(left, 4), 0))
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

// Rows in global memory. A unit is one value.
struct GlobalRows {
  const uint8_t* base;
  int64_t row_stride;  // in bytes
  int unit_stride;     // in bytes
  int row_bytes;       // of values
};

// Reads a value at a time, with consecutive threads on consecutive rows, which suits a transposed
// matrix. `left` bytes of the row remain from `from` on.
template <class Staged, int kThreads, class Unit>
__device__ __forceinline__ void GatherStage(const uint8_t* from, int unit_stride, int left,
                                            Staged& to) {
  constexpr int kUnit = sizeof(Unit);
  constexpr int kChunksAtOnce = kThreads / Staged::kRows;
  if (threadIdx.x >= kChunksAtOnce * Staged::kRows) return;
#pragma unroll 1
  for (int byte = threadIdx.x / Staged::kRows * kChunkBytes; byte < Staged::kRowBytes;
       byte += kChunksAtOnce * kChunkBytes) {
    Unit* chunk = reinterpret_cast<Unit*>(to.At(threadIdx.x % Staged::kRows, byte));
    const int first = byte / kUnit;
    // A whole chunk of bytes at once would take more registers than the multiplying does.
    constexpr int kAtOnce = std::min(kChunkBytes / kUnit, 8);
#pragma unroll 1
    for (int done = 0; done < kChunkBytes / kUnit; done += kAtOnce) {
      struct alignas(kAtOnce * kUnit) {
        Unit units[kAtOnce];
      } part;
      const uint8_t* at = from + int64_t{first + done} * unit_stride;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, at += unit_stride) {
        part.units[i] = (first + done + i) * kUnit < left ? *reinterpret_cast<const Unit*>(at) : 0;
      }
      *reinterpret_cast<decltype(part)*>(chunk + done) = part;
    }
  }
}

// Copies the same rows of each stage. Rows that are contiguous and aligned go in asynchronous
// chunks, with consecutive threads along a row. Others are gathered.
template <class Staged, int kThreads, class Unit>
class RowCopier {
 public:
  // `row_at` gives the global row behind each of the first `rows` staged ones.
  template <class RowAt>
  __device__ __forceinline__ RowCopier(const GlobalRows& from, int rows, RowAt row_at,
                                       Staged* slots)
      : slots_(slots) {
    const bool direct = from.unit_stride == sizeof(Unit) &&
                        AlignedTo16(from.row_stride | from.row_bytes, from.base);
    const int first_row = direct ? threadIdx.x / Staged::kRowChunks : threadIdx.x % Staged::kRows;
    const int byte = direct ? threadIdx.x % Staged::kRowChunks * kChunkBytes : 0;
    gather_stride_ = Kept(direct ? 0 : from.unit_stride);
    rows_ = rows - first_row;
    bytes_ = Kept<int>(from.row_bytes - byte);
    place_ = Kept(SharedAddress(slots) + Staged::Place(first_row, byte));
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = first_row + i * kRowsAtOnce;
      const uint64_t start =
          uint64_t{row < rows ? row_at(row) : 0} * static_cast<uint32_t>(from.row_stride);
      starts_[i] = Kept(from.base + start + byte);
    }
  }

  // With kWhole, all the staged rows exist.
  template <bool kWhole = false>
  __device__ __forceinline__ void Start(int stage, int slot) const {
    const uint32_t at = stage * Staged::kRowBytes;
    if (!kWhole && rows_ <= 0) return;
    if (gather_stride_ != 0) {
      return GatherStage<Staged, kThreads, Unit>(starts_[0] + at / sizeof(Unit) * gather_stride_,
                                                 gather_stride_, bytes_ - at, slots_[slot]);
    }
    const uint32_t to = place_ + slot * sizeof(Staged);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (!kWhole && i * kRowsAtOnce >= rows_) break;
      const uint32_t offset = Staged::Place(i * kRowsAtOnce, 0);
      const uint32_t twist = offset % Staged::kRowBytes;
      StartCopy((to ^ twist) + (offset - twist), starts_[i] + at,
                static_cast<int>(at) < bytes_ ? kChunkBytes : 0);
    }
  }

 private:
  static constexpr int kRowsAtOnce = kThreads / Staged::kRowChunks;
  static constexpr int kCopies = CeilDiv(Staged::kRows, kRowsAtOnce);
  static_assert(kThreads % Staged::kRowChunks == 0 && kThreads >= Staged::kRows);

  Staged* slots_;
  int gather_stride_;  // between units, or 0 for chunks
  // These four count from this thread's first chunk.
  int rows_;
  int bytes_;
  uint32_t place_;
  const uint8_t* starts_[kCopies];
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

__host__ __device__ __forceinline__ GlobalRows InputRowsOf(const Operand& source) {
  const bool split = source.dtype != DType::kBF16;
  const int row_bytes = (split ? source.PlanePitch() : source.width) * 2;
  return {static_cast<const uint8_t*>(split ? source.planes : source.values), row_bytes, 2,
          row_bytes};
}

}  // namespace moed::internal
