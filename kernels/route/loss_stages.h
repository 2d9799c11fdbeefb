// The stages of a router's losses. A token's probabilities are the softmax of its E logits, or for
// kSigmoid and kSqrtSoftplus its scores over their sum.
#pragma once

#include "moed/kernels/route/loss_options.h"
#include "moed/kernels/route/route_stages.h"

namespace moed::internal {

constexpr float kScoreSumEpsilon = 1e-20F;

struct LossGate : Gate {
  LossOptions losses;
  IndexArray active_tokens;
  const uint8_t* padding_mask = nullptr;

  MOED_HOST_DEVICE bool IsPadding(int token) const {
    if (active_tokens && token >= active_tokens[0]) return true;
    return padding_mask != nullptr && padding_mask[token] != 0;
  }
  MOED_HOST_DEVICE int64_t SequenceOf(int token) const {
    return losses.interleaved ? token % losses.sequences : token / (tokens / losses.sequences);
  }
  MOED_HOST_DEVICE bool NormalizesScores() const {
    return router.score == Score::kSigmoid || router.score == Score::kSqrtSoftplus;
  }
  // Of the slopes, whose rows end in zeros so that they can be read in whole vectors.
  MOED_HOST_DEVICE int64_t SlopePitch() const { return RoundUp(experts, 16); }
};

// Counts the first top_k of each token's `ids` by sequence and expert.
struct BalanceCountStage : LossGate {
  Choices ids;
  int32_t* counts = nullptr;  // [B, E]
};
void RunOnCpu(const BalanceCountStage& stage, ThreadPool* threads);

// Both losses are sums over tokens. This finds what multiplies their terms.
struct LossFactorStage : LossGate {
  IndexArray whole_counts;  // [B, E]; with `slopes`, one of these two
  FloatArray real_counts;
  // [B, SlopePitch()]: the balance loss's derivative by a probability, which is
  // count * E / (B * K * S^2). S is the sequences' mean length, and follows from the counts. Where
  // those are whole, so is S: Megatron-Core rounds it down. It is then at least 1.
  float* slopes = nullptr;
  float* token_share = nullptr;  // [1]: one over the number of tokens that are not padding
  StatusWord* status = nullptr;
};
void RunOnCpu(const LossFactorStage& stage, ThreadPool* threads);

// Sums in an order that depends only on the shapes.
struct LossStage : LossGate {
  const float* slopes = nullptr;
  const float* token_share = nullptr;
  float* balance_terms = nullptr;  // scratch [T]
  float* log_sums = nullptr;       // scratch [T]
  float* balance_loss = nullptr;
  float* z_loss = nullptr;
};
void RunOnCpu(const LossStage& stage, ThreadPool* threads);

struct LossGradientStage : LossGate {
  const float* slopes = nullptr;
  const float* token_share = nullptr;
  FloatArray grad_balance_loss;
  FloatArray grad_z_loss;
  float* grad_logits = nullptr;
  bool adds = false;  // to the weights' gradient, which is there already
};
void RunOnCpu(const LossGradientStage& stage, ThreadPool* threads);

}  // namespace moed::internal
