// A warp finds each token's terms, and one block then adds them up in a fixed order. The only
// atomics are on whole counts, so a call always gives the same bits.
#include <algorithm>

#include "moed/kernels/core/cuda/divisor.cuh"
#include "moed/kernels/core/cuda/launch.cuh"
#include "moed/kernels/route/loss_terms.cuh"

namespace moed::internal {
namespace {

constexpr int kTokenWarps = 4;
constexpr int kSumThreads = 512;
constexpr int kTermsAtOnce = 8;
constexpr int kCountThreads = 1024;
constexpr int kChoicesPerThread = 4;

// Each sequence's choices are cut into `parts`, and a block counts one of them in shared memory.
// With several parts, the counts must start at zero.
__global__ void __launch_bounds__(kCountThreads)
    BalanceCountKernel(const __grid_constant__ BalanceCountStage stage, int length, Divisor parts,
                       Divisor top_k) {
  extern __shared__ int own_counts[];
  const int sequence = parts.Quotient(blockIdx.x);
  const int part = blockIdx.x - sequence * parts.value();
  for (int e = threadIdx.x; e < stage.experts; e += blockDim.x) own_counts[e] = 0;
  // An id fits its low word, which is all that is read of a wide one.
  const auto* ids = static_cast<const int32_t*>(stage.ids.data);
  const int id_words = stage.ids.wide ? 2 : 1;
  AwaitPreviousKernel();
  int experts[kChoicesPerThread];
#pragma unroll
  for (int i = 0; i < kChoicesPerThread; ++i) {
    const uint32_t choice = (part * kChoicesPerThread + i) * blockDim.x + threadIdx.x;
    const int place = top_k.Quotient(choice);
    const int64_t token = stage.losses.interleaved
                              ? int64_t{place} * stage.losses.sequences + sequence
                              : int64_t{sequence} * length + place;
    const int k = choice - place * top_k.value();
    experts[i] = place < length ? ids[(token * stage.slots + k) * id_words] : -1;
  }
  __syncthreads();
#pragma unroll
  for (const int expert : experts) {
    if (expert >= 0 && expert < stage.experts) atomicAdd(own_counts + expert, 1);
  }
  __syncthreads();
  int32_t* counts = stage.counts + int64_t{sequence} * stage.experts;
  for (int e = threadIdx.x; e < stage.experts; e += blockDim.x) {
    if (parts.value() == 1) {
      counts[e] = own_counts[e];
    } else if (own_counts[e] != 0) {
      atomicAdd(counts + e, own_counts[e]);
    }
  }
}

// Only thread 0 gets the block's sums.
template <int kSums>
__device__ __forceinline__ void SumOverBlock(double (&sums)[kSums]) {
  __shared__ double by_warp[kSums][kWarpSize];
  const auto sum_over_warp = [&] {
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
#pragma unroll
      for (double& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, step);
    }
  };
  sum_over_warp();
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    if (Lane() == 0) by_warp[i][Warp()] = sums[i];
  }
  __syncthreads();
  if (Warp() != 0) return;
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] = Lane() < BlockWarps() ? by_warp[i][Lane()] : 0;
  sum_over_warp();
}

// Calls add(term(i)) for this thread's share of the i below `count`. It starts several loads before
// it waits for one.
template <class Term, class Add>
__device__ __forceinline__ void ForOwnTerms(int count, Term term, Add add) {
  for (int64_t first = threadIdx.x; first < count; first += kTermsAtOnce * blockDim.x) {
    decltype(term(0)) terms[kTermsAtOnce];
#pragma unroll
    for (int i = 0; i < kTermsAtOnce; ++i)
      terms[i] = term(min(first + i * blockDim.x, count - int64_t{1}));
#pragma unroll
    for (int i = 0; i < kTermsAtOnce; ++i) {
      if (first + i * blockDim.x < count) add(terms[i]);
    }
  }
}

// This thread's share of the counts' total, and of the tokens that are not padding.
__device__ __forceinline__ void AddTotals(const LossFactors& stage, double& total,
                                          double& real_tokens) {
  const Padding& padding = stage.padding;
  const int64_t given = padding.active_tokens ? padding.active_tokens[0] : stage.tokens;
  for (int64_t at = threadIdx.x; at < stage.NumCounts(); at += blockDim.x) total += stage.Count(at);
  const int active = max(min(given, int64_t{stage.tokens}), int64_t{0});
  int tokens = threadIdx.x == 0 ? active : 0;
  if (padding.mask != nullptr) {
    ForOwnTerms(
        active, [&](int token) { return padding.mask[token]; },
        [&](uint8_t masked) { tokens -= masked != 0 ? 1 : 0; });
  }
  real_tokens = tokens;
}

__global__ void __launch_bounds__(kTokenWarps* kWarpSize)
    LossTermsKernel(const __grid_constant__ LossStage stage) {
  const int token = GridWarp();
  if (GridWarp() >= stage.tokens) return;
  AwaitPreviousKernel();
  const bool padding = stage.padding.Has(token);
  const TokenTerms terms(stage, token);
  if (Lane() != 0) return;
  stage.balance_terms[token] = padding ? 0 : terms.mean_count();
  stage.log_sums[token] = padding ? 0 : terms.log_sum();
}

__global__ void __launch_bounds__(kSumThreads)
    LossSumKernel(const __grid_constant__ LossStage stage) {
  AwaitPreviousKernel();
  double sums[4] = {};
  double& balance = sums[0];
  double& squares = sums[1];
  double& total = sums[2];
  double& real_tokens = sums[3];
  ForOwnTerms(
      stage.tokens,
      [&](int token) {
        return float2{stage.balance_terms[token], stage.log_sums[token]};
      },
      [&](float2 terms) {
        balance += terms.x;
        squares += double{terms.y} * terms.y;
      });
  AddTotals(stage, total, real_tokens);
  SumOverBlock(sums);
  if (threadIdx.x != 0) return;
  if (stage.balance_loss != nullptr) *stage.balance_loss = balance * stage.BalanceFactor(total);
  if (stage.z_loss != nullptr) *stage.z_loss = squares * TokenShare(real_tokens);
}

__global__ void __launch_bounds__(kSumThreads)
    LossFactorKernel(const __grid_constant__ LossGradientStage stage) {
  AwaitPreviousKernel();
  const float by_balance = stage.grad_balance_loss ? stage.grad_balance_loss[0] : 0;
  const float by_z = stage.grad_z_loss ? stage.grad_z_loss[0] : 0;
  double sums[2] = {};
  auto& [total, real_tokens] = sums;
  AddTotals(stage, total, real_tokens);
  SumOverBlock(sums);
  if (threadIdx.x != 0) return;
  // The balance factor goes with the inverse square of the counts, so only its root fits F32.
  const double root = sqrt(stage.BalanceFactor(total));
  stage.factors[0] = by_balance * root;
  stage.factors[1] = by_z * TokenShare(real_tokens);
  stage.factors[2] = root;
}

__global__ void __launch_bounds__(kTokenWarps* kWarpSize)
    LossGradientKernel(const __grid_constant__ LossGradientStage stage) {
  const int token = GridWarp();
  if (GridWarp() >= stage.tokens) return;
  AwaitPreviousKernel();
  const float by_count = stage.factors[0];
  const float by_z = stage.factors[1];
  const float count_scale = stage.factors[2];
  const bool padding = stage.padding.Has(token);
  const TokenTerms terms(stage, token);
  float* row = stage.grad_logits + int64_t{token} * stage.columns;
  for (int first = 0; first < stage.columns; first += kStretch) {
    Stretch earlier = {};
    if (stage.adds) LoadStretch(row, first, stage.columns, 0.0F, earlier);
    Stretch gradients;
    terms.Gradients(first, by_count, count_scale, by_z, gradients);
#pragma unroll
    for (int i = 0; i < kStretchPerLane; ++i) {
      const int column = StretchColumn(first, i);
      if (column < stage.columns) row[column] = earlier[i] + (padding ? 0 : gradients[i]);
    }
  }
}

Grid WarpPerToken(int tokens, bool followed) {
  return {.blocks = CeilDiv<int64_t>(tokens, kTokenWarps),
          .threads = kTokenWarps * kWarpSize,
          .followed = followed};
}

// One block, with no more warps than its longest sum can use.
Grid SumBlock(const LossFactors& stage, bool followed) {
  const int64_t terms = std::max<int64_t>(stage.tokens / kTermsAtOnce, stage.NumCounts());
  const auto threads = std::clamp<int64_t>(RoundUp(terms, kWarpSize), kWarpSize, kSumThreads);
  return {.threads = static_cast<int>(threads), .followed = followed};
}

}  // namespace

void RunOnCuda(const BalanceCountStage& stage, CudaQueue& queue) {
  const int64_t sequences = stage.losses.sequences;
  const int length = stage.tokens / stage.losses.sequences;
  const int64_t choices = std::max<int64_t>(int64_t{length} * stage.router.top_k, 1);
  const auto threads = std::clamp<int64_t>(RoundUp(choices, kWarpSize), 128, kCountThreads);
  const int64_t parts = CeilDiv(choices, threads * kChoicesPerThread);
  if (parts > 1) Fill(queue, stage.counts, sequences * stage.experts, 0);
  Launch(queue, BalanceCountKernel,
         {sequences * parts, static_cast<int>(threads), stage.experts * sizeof(int)}, stage, length,
         Divisor(parts), Divisor(stage.router.top_k));
}

void RunOnCuda(const LossStage& stage, CudaQueue& queue) {
  Launch(queue, LossTermsKernel, WarpPerToken(stage.tokens, /*followed=*/true), stage);
  Launch(queue, LossSumKernel, SumBlock(stage, /*followed=*/false), stage);
}

void RunOnCuda(const LossGradientStage& stage, CudaQueue& queue) {
  Launch(queue, LossFactorKernel, SumBlock(stage, /*followed=*/true), stage);
  Launch(queue, LossGradientKernel, WarpPerToken(stage.tokens, /*followed=*/false), stage);
}

}  // namespace moed::internal
