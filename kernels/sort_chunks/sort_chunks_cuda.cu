// One block checks the sizes and the order and scans them into each chunk's start in x and in y.
// Then a thread per token finds its chunk by binary search. Permute's kernel moves the rows.
#include <cub/block/block_scan.cuh>

#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/core/search.h"
#include "moed/kernels/sort_chunks/sort_chunks_stages.h"

namespace moed::internal {
namespace {

constexpr int kThreads = 256;

struct Tables {
  __device__ explicit Tables(const ChunkStage& stage)
      : x_starts(stage.scratch),
        y_starts(x_starts + stage.chunks + 1),
        places(y_starts + stage.chunks),
        valid(places + stage.chunks) {}

  int32_t* x_starts;  // [C + 1]
  int32_t* y_starts;  // by chunk of x
  int32_t* places;    // each chunk's first position in `order`
  int32_t* valid;
};

// Calls store(i, the sum of size_of over all before i), and returns the whole sum.
template <class SizeOf, class Store>
__device__ int64_t ScanChunks(int chunks, SizeOf size_of, Store store) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  int64_t total = 0;
  for (int first = 0; first < chunks; first += kThreads) {
    const int i = first + threadIdx.x;
    int64_t before = 0;
    int64_t sum = 0;
    Scan(storage).ExclusiveSum(i < chunks ? size_of(i) : 0, before, sum);
    if (i < chunks) store(i, total + before);
    total += sum;
    __syncthreads();
  }
  return total;
}

__global__ void __launch_bounds__(kThreads) ScanKernel(const __grid_constant__ ChunkStage stage) {
  const Tables tables(stage);
  AwaitPreviousKernel();
  bool valid = true;
  const auto require = [&](bool holds, Fault fault, int64_t index) {
    if (!holds) Report(stage.status, fault, index);
    valid = valid && holds;
    return holds;
  };
  const auto chunk_at = [&](int place) {
    const int64_t chunk = stage.order[place];
    return require(chunk >= 0 && chunk < stage.chunks, Fault::kBadOrder, place) ? chunk : -1;
  };

  const int64_t total = ScanChunks(
      stage.chunks,
      [&](int chunk) {
        const int64_t size = stage.sizes[chunk];
        return require(size >= 0 && size <= stage.tokens, Fault::kBadSize, chunk) ? size : 0;
      },
      [&](int chunk, int64_t start) {
        tables.x_starts[chunk] = static_cast<int32_t>(start);
        tables.places[chunk] = INT32_MAX;
      });
  if (threadIdx.x == 0) {
    require(total == stage.tokens, Fault::kSizesSum, total);
    tables.x_starts[stage.chunks] = stage.tokens;
  }
  for (int place = threadIdx.x; place < stage.chunks; place += kThreads) {
    if (const int64_t chunk = chunk_at(place); chunk >= 0) atomicMin(tables.places + chunk, place);
  }
  __syncthreads();

  int64_t chunk = -1;
  ScanChunks(
      stage.chunks,
      [&](int place) -> int64_t {
        chunk = chunk_at(place);
        if (chunk < 0 || !require(tables.places[chunk] == place, Fault::kBadOrder, place)) return 0;
        return int64_t{tables.x_starts[chunk + 1]} - tables.x_starts[chunk];
      },
      [&](int /*place*/, int64_t start) {
        if (valid) tables.y_starts[chunk] = static_cast<int32_t>(start);
      });
  const int all_valid = __syncthreads_and(valid);
  if (threadIdx.x == 0) *tables.valid = all_valid;
}

__global__ void RowsKernel(const __grid_constant__ ChunkStage stage) {
  const Tables tables(stage);
  AwaitPreviousKernel();
  if (GridThread() >= stage.tokens) return;
  const auto token = static_cast<int>(GridThread());
  int row = -1;
  if (*tables.valid != 0) {
    const int chunk = LastAtOrBelow(tables.x_starts, stage.chunks, token);
    row = tables.y_starts[chunk] + (token - tables.x_starts[chunk]);
  }
  stage.slot_rows[token] = row;
}

}  // namespace

void RunOnCuda(const ChunkStage& stage, CudaQueue& queue) {
  Launch(queue, ScanKernel, {.threads = kThreads, .followed = true}, stage);
  Launch(queue, RowsKernel, {CeilDiv<int64_t>(stage.tokens, kThreads), kThreads}, stage);
}

}  // namespace moed::internal
