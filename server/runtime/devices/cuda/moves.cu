// Each move is cut into tiles, and a warp copies one tile. So the few small tensors of a usual call
// take one block, and all their loads are in flight together.
#include <algorithm>

#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/core/cuda/warp.cuh"
#include "moed/server/runtime/devices/cuda/moves.h"

namespace moed::server {
namespace {

using internal::kWarpSize;

constexpr int kWarpsPerBlock = 16;
constexpr int kTileBytes = 1024;

struct MoveList {
  int count;
  uint32_t tile_ends[kMaxMoves];
  Move moves[kMaxMoves];
};

template <class Unit>
__device__ __forceinline__ void CopyTile(std::byte* to, const std::byte* from, int bytes,
                                         bool faulted) {
  constexpr int kUnitsPerLane = kTileBytes / kWarpSize / sizeof(Unit);
  const int lane = internal::Lane();
  const int units = bytes / sizeof(Unit);
  Unit values[kUnitsPerLane] = {};
#pragma unroll
  for (int i = 0; i < kUnitsPerLane; ++i) {
    const int unit = i * kWarpSize + lane;
    if (from != nullptr && unit < units) values[i] = reinterpret_cast<const Unit*>(from)[unit];
  }
  const int rest = units * sizeof(Unit) + lane;
  const std::byte last = from != nullptr && rest < bytes ? from[rest] : std::byte{};
  if (faulted) return;  // only now, so that the loads do not wait for the status
#pragma unroll
  for (int i = 0; i < kUnitsPerLane; ++i) {
    const int unit = i * kWarpSize + lane;
    if (unit < units) reinterpret_cast<Unit*>(to)[unit] = values[i];
  }
  if (rest < bytes) to[rest] = last;
}

__device__ __forceinline__ void AddTile(const Move& tile) {
  auto* const to = reinterpret_cast<unsigned long long*>(tile.to);
  const auto* const from = reinterpret_cast<const unsigned long long*>(tile.from);
  const int counts = tile.bytes / sizeof(*to);
  for (int i = internal::Lane(); i < counts; i += kWarpSize) atomicAdd(to + i, from[i]);
}

// The part of a move that falls to this warp, which may be empty.
__device__ __forceinline__ Move TileOfWarp(const MoveList& list) {
  const uint32_t tile = blockIdx.x * kWarpsPerBlock + internal::Warp();
  int index = 0;
  while (index < list.count && tile >= list.tile_ends[index]) ++index;
  if (index == list.count) return {};
  const Move& move = list.moves[index];
  const size_t offset = size_t{tile - (index == 0 ? 0 : list.tile_ends[index - 1])} * kTileBytes;
  return {move.to + offset, move.from == nullptr ? nullptr : move.from + offset,
          min(size_t{move.bytes} - offset, size_t{kTileBytes}), move.adds};
}

__device__ __forceinline__ void ReportEnd(StatusWord status, StreamWords* words,
                                          StatusWord* report) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence_system();
  if (gridDim.x > 1) {
    // The last block to finish wraps the count back to zero, ready for the next call.
    if (atomicInc(&words->finished_blocks, gridDim.x - 1) != gridDim.x - 1) return;
    __threadfence_system();
  }
  if (status != 0) words->status = 0;
  *static_cast<volatile StatusWord*>(report) = status;
}

__global__ void __launch_bounds__(kWarpsPerBlock* kWarpSize)
    MoveKernel(const __grid_constant__ MoveList list, StreamWords* words, StatusWord* report) {
  const Move tile = TileOfWarp(list);
  const auto addresses =
      reinterpret_cast<uintptr_t>(tile.to) | reinterpret_cast<uintptr_t>(tile.from);
  internal::AwaitPreviousKernel();
  const StatusWord status = words == nullptr ? 0 : words->status;
  if (tile.adds) {
    if (status == 0) AddTile(tile);
  } else if (addresses % sizeof(uint4) == 0) {
    CopyTile<uint4>(tile.to, tile.from, tile.bytes, status != 0);
  } else if (addresses % sizeof(uint32_t) == 0) {
    CopyTile<uint32_t>(tile.to, tile.from, tile.bytes, status != 0);
  } else {
    CopyTile<uint8_t>(tile.to, tile.from, tile.bytes, status != 0);
  }
  if (words != nullptr) ReportEnd(status, words, report);
}

}  // namespace

void LaunchMoves(internal::CudaQueue& queue, std::span<const Move> moves) {
  if (!moves.empty()) LaunchLastMoves(queue, moves, nullptr, nullptr);
}

void LaunchLastMoves(internal::CudaQueue& queue, std::span<const Move> moves, StreamWords* words,
                     StatusWord* report) {
  MoveList list{};
  int64_t tiles = 0;
  for (const Move& move : moves) {
    tiles += CeilDiv(move.bytes, kTileBytes);
    list.tile_ends[list.count] = tiles;
    list.moves[list.count++] = move;
  }
  const int64_t blocks = std::max<int64_t>(CeilDiv(tiles, kWarpsPerBlock), 1);
  internal::Launch(queue, MoveKernel, {blocks, kWarpsPerBlock * kWarpSize}, list, words, report);
}

}  // namespace moed::server
