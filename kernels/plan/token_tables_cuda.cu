// A warp per token. A bitmap in shared memory tells which ranks the token has already named, and
// each block adds its counts to the output once.
#include <algorithm>

#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/core/cuda/warp.cuh"
#include "moed/kernels/core/limits.h"
#include "moed/kernels/plan/plan_stages.h"

namespace moed::internal {
namespace {

constexpr int kWarps = 16;
constexpr int kMostBlocks = 512;

__device__ __forceinline__ void StoreExpertRows(const TokenTablesStage& stage, int64_t token) {
  const SlotFilter& filter = stage.filter;
  const int slots = filter.choices.slots_per_token;
  auto* rows = reinterpret_cast<uint32_t*>(stage.expert_rows) + token * filter.local_experts;
  for (int local = Lane(); local < filter.local_experts; local += kWarpSize) rows[local] = ~0U;
  __syncwarp();
  for (int k = Lane(); k < slots; k += kWarpSize) {
    const auto slot = static_cast<int>(token * slots + k);
    const int row = stage.slot_rows[slot];
    const int local = row < 0 ? -1 : filter.LocalExpert(slot);
    if (local >= 0) atomicMin(rows + local, row);
  }
}

__device__ __forceinline__ void MarkRanks(const TokenTablesStage& stage, int64_t token,
                                          uint32_t* named, int* counts) {
  const SlotFilter& filter = stage.filter;
  const int slots = filter.choices.slots_per_token;
  for (int word = Lane(); word * 32 < stage.ranks; word += kWarpSize) named[word] = 0;
  __syncwarp();
  for (int k = Lane(); k < slots; k += kWarpSize) {
    const int expert = filter.choices.Expert(token * slots + k, filter.experts);
    if (expert < 0) continue;
    const int rank = stage.RankOf(expert);
    const uint32_t bit = 1U << rank % 32;
    if ((atomicOr(named + rank / 32, bit) & bit) == 0) atomicAdd(counts + rank, 1);
  }
  __syncwarp();
  for (int rank = Lane(); stage.token_ranks != nullptr && rank < stage.ranks; rank += kWarpSize) {
    stage.token_ranks[token * stage.ranks + rank] = named[rank / 32] >> rank % 32 & 1;
  }
  __syncwarp();
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    TokenTablesKernel(const __grid_constant__ TokenTablesStage stage) {
  __shared__ uint32_t named[kWarps][kMaxExperts / 32];
  extern __shared__ int counts[];
  for (int rank = threadIdx.x; rank < stage.ranks; rank += blockDim.x) counts[rank] = 0;
  __syncthreads();
  AwaitPreviousKernel();
  for (int64_t token = GridWarp(); token < stage.tokens; token += gridDim.x * kWarps) {
    if (stage.expert_rows != nullptr) StoreExpertRows(stage, token);
    if (stage.ranks > 0) MarkRanks(stage, token, named[Warp()], counts);
  }
  __syncthreads();
  if (stage.rank_counts == nullptr) return;
  for (int rank = threadIdx.x; rank < stage.ranks; rank += blockDim.x) {
    if (counts[rank] != 0) atomicAdd(stage.rank_counts + rank, counts[rank]);
  }
}

}  // namespace

void RunOnCuda(const TokenTablesStage& stage, CudaQueue& queue) {
  if (stage.rank_counts != nullptr) Fill(queue, stage.rank_counts, stage.ranks, 0);
  const int64_t blocks = std::min<int64_t>(CeilDiv<int64_t>(stage.tokens, kWarps), kMostBlocks);
  Launch(queue, TokenTablesKernel, {blocks, kWarps * kWarpSize, stage.ranks * sizeof(int)}, stage);
}

}  // namespace moed::internal
