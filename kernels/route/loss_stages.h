// The stages of a router's losses. A token's probabilities are the softmax of its E logits, or for
// kSigmoid and kSqrtSoftplus its scores over their sum.
#pragma once

#include <cfloat>
#include <cmath>

#include "moed/kernels/route/loss_options.h"
#include "moed/kernels/route/route_stages.h"

namespace moed::internal {

constexpr float kScoreSumEpsilon = 1e-20F;

struct LossGate : Gate {
  LossOptions losses;
  Padding padding;

  MOED_HOST_DEVICE int64_t SequenceOf(int token) const {
    if (losses.sequences == 1) return 0;
    return losses.interleaved ? token % losses.sequences : token / (tokens / losses.sequences);
  }
  MOED_HOST_DEVICE bool NormalizesScores() const {
    return router.score == Score::kSigmoid || router.score == Score::kSqrtSoftplus;
  }
};

// Counts the first top_k of each token's `ids` by sequence and expert.
struct BalanceCountStage : LossGate {
  IndexArray ids;
  int32_t* counts = nullptr;  // [B, E]
};
void RunOnCpu(const BalanceCountStage& stage, ThreadPool* threads);
void RunOnCuda(const BalanceCountStage& stage, CudaQueue& queue);

// Both losses are sums over tokens. This has what multiplies their terms.
struct LossFactors : LossGate {
  IndexArray whole_counts;  // [B, E]; for the balance loss, one of these two
  FloatArray real_counts;
  StatusWord* status = nullptr;

  MOED_HOST_DEVICE bool HasCounts() const { return whole_counts || real_counts; }
  MOED_HOST_DEVICE int64_t NumCounts() const {
    return HasCounts() ? int64_t{losses.sequences} * experts : 0;
  }

  static MOED_HOST_DEVICE bool IsCount(float count) { return count >= 0 && count <= FLT_MAX; }

  // The count at flat position `at`, or 0 for a kBadTotal.
  MOED_HOST_DEVICE double Count(int64_t at) const {
    const double count = whole_counts ? static_cast<double>(whole_counts[at]) : real_counts[at];
    if (IsCount(static_cast<float>(count))) return count;
    Report(status, Fault::kBadTotal, at);
    return 0;
  }

  // The balance loss is this times the sum of each probability times its count: E / (B * K * S^2).
  // S is the sequences' mean length, and follows from the `total` of the counts. Where those are
  // whole, so is S: Megatron-Core rounds it down. It is then at least 1.
  MOED_HOST_DEVICE double BalanceFactor(double total) const {
    const double slots = static_cast<double>(losses.sequences) * router.top_k;
    const double length = whole_counts ? fmax(floor(total / slots), 1.0) : total / slots;
    return total == 0 ? 0 : experts / (slots * length * length);
  }
};

// The z-loss is this times the sum of the squares, over the tokens that are not padding.
MOED_HOST_DEVICE double TokenShare(double real_tokens) { return 1 / fmax(real_tokens, 1.0); }

// Sums in an order that depends only on the shapes.
struct LossStage : LossFactors {
  float* balance_terms = nullptr;  // scratch [T]
  float* log_sums = nullptr;       // scratch [T]
  float* balance_loss = nullptr;
  float* z_loss = nullptr;
};
void RunOnCpu(const LossStage& stage, ThreadPool* threads);
void RunOnCuda(const LossStage& stage, CudaQueue& queue);

struct LossGradientStage : LossFactors {
  FloatArray grad_balance_loss;
  FloatArray grad_z_loss;
  float* factors = nullptr;  // scratch [3], from one CUDA kernel to the next
  float* grad_logits = nullptr;
  bool adds = false;  // to the weights' gradient, which is there already
};
void RunOnCpu(const LossGradientStage& stage, ThreadPool* threads);
void RunOnCuda(const LossGradientStage& stage, CudaQueue& queue);

}  // namespace moed::internal
