// What the losses take from one token. A warp goes through the token's experts in stretches of 256,
// of which a lane has every 32nd. Options are decided once for a stretch, so that its loads are in
// flight together.
#pragma once

#include <cuda_fp16.h>

#include "moed/kernels/route/loss_stages.h"
#include "moed/kernels/route/weigh.cuh"

namespace moed::internal {

constexpr int kStretchPerLane = 8;
constexpr int kStretch = kStretchPerLane * kWarpSize;
using Stretch = float[kStretchPerLane];

__device__ __forceinline__ int StretchColumn(int first, int i) {
  return first + i * kWarpSize + Lane();
}

// The columns of `row` from `first` on. Those from `end` on get `fill`.
template <class T>
__device__ __forceinline__ void LoadStretch(const T* row, int first, int end, T fill,
                                            Stretch& values) {
  const T* own = row + StretchColumn(first, 0);
  T loaded[kStretchPerLane];
#pragma unroll
  for (int i = 0; i < kStretchPerLane; ++i) {
    loaded[i] = StretchColumn(first, i) < end ? own[i * kWarpSize] : fill;
  }
#pragma unroll
  for (int i = 0; i < kStretchPerLane; ++i) values[i] = static_cast<float>(loaded[i]);
}

class TokenTerms {
 public:
  // A whole warp makes one.
  __device__ __forceinline__ TokenTerms(const LossFactors& stage, int token)
      : stage_(stage),
        normalizes_(stage.HasCounts() && stage.NormalizesScores()),
        first_logit_(int64_t{token} * stage.columns),
        first_count_(stage.SequenceOf(token) * stage.experts) {
    float softmax_sum = 0;
    float score_sum = 0;
    float counted_sum = 0;
    for (int first = 0; first < stage.experts; first += kStretch) {
      Stretch given, logits, counts, terms, scores;
      Load(first, given, logits, counts);
      const float shrinking = RaiseLargest(logits);
      FindScores(logits, terms, scores);
      softmax_sum *= shrinking;
      if (!normalizes_) counted_sum *= shrinking;
#pragma unroll
      for (int i = 0; i < kStretchPerLane; ++i) {
        softmax_sum += terms[i];
        score_sum += scores[i];
        counted_sum = fmaf(scores[i], counts[i], counted_sum);
      }
    }
    softmax_sum_ = fmaxf(WarpSum(softmax_sum), 1);  // less only where every term is zero
    score_sum = WarpSum(score_sum) + kScoreSumEpsilon;
    score_sum_ = normalizes_ ? score_sum : softmax_sum_;
    mean_count_ = WarpSum(counted_sum) / score_sum_;
    log_sum_ = largest_ + logf(softmax_sum_);
  }

  // The sum of each probability times its count.
  __device__ __forceinline__ float mean_count() const { return mean_count_; }
  __device__ __forceinline__ float log_sum() const { return log_sum_; }

  // Of by_count * count_scale * mean_count() + by_z * log_sum()^2, for the given logits from
  // `first` on. They are 0 past the last expert.
  __device__ __forceinline__ void Gradients(int first, float by_count, float count_scale,
                                            float by_z, Stretch& gradients) const {
    Stretch given, logits, counts, terms, scores;
    Load(first, given, logits, counts);
    FindScores(logits, terms, scores);
    if (normalizes_) {
#pragma unroll
      for (int i = 0; i < kStretchPerLane; ++i) {
        scores[i] *= stage_.router.score == Score::kSigmoid
                         ? SigmoidScore(-logits[i])
                         : LogSlope(logits[i], Score::kSqrtSoftplus);
      }
    }
    const float by_score = 1 / score_sum_;
    const float by_term = 2 * by_z / softmax_sum_;
#pragma unroll
    for (int i = 0; i < kStretchPerLane; ++i) {
      const float of_z = terms[i] * log_sum_ * by_term;
      const float excess = (counts[i] - mean_count_) * count_scale;
      gradients[i] = ThroughSoftCap(fmaf(scores[i] * by_score * excess, by_count, of_z), given[i],
                                    stage_.router.soft_cap);
    }
  }

 private:
  // `logits` are the effective ones. A bad count is 0 here, and the sum of the counts reports it.
  __device__ __forceinline__ void Load(int first, Stretch& given, Stretch& logits,
                                       Stretch& counts) const {
    const auto load_logits = [&]<class T>(T nan) {
      const T* row = static_cast<const T*>(stage_.logits.data) + first_logit_;
      LoadStretch(row, first, stage_.experts, nan, given);
    };
    const auto load_counts = [&]<class T>(const void* data, T zero) {
      LoadStretch(static_cast<const T*>(data) + first_count_, first, stage_.experts, zero, counts);
    };
    const DType dtype = stage_.logits.dtype;
    dtype == DType::kF32    ? load_logits(NAN)
    : dtype == DType::kBF16 ? load_logits(__nv_bfloat16(NAN))
                            : load_logits(__half(NAN));
    const IndexArray whole = stage_.whole_counts;
    if (whole) {
      whole.wide ? load_counts(whole.data, int64_t{0}) : load_counts(whole.data, int32_t{0});
    } else if (stage_.real_counts) {
      load_counts(stage_.real_counts.data, 0.0F);
    } else {
      memset(counts, 0, sizeof(counts));
    }
#pragma unroll
    for (int i = 0; i < kStretchPerLane; ++i) {
      if (!LossFactors::IsCount(counts[i])) counts[i] = 0;
      logits[i] = EffectiveLogit(given[i], 0);
    }
    if (stage_.router.soft_cap <= 0) return;
#pragma unroll
    for (int i = 0; i < kStretchPerLane; ++i) {
      logits[i] = EffectiveLogit(given[i], stage_.router.soft_cap);
    }
  }

  // Gives what the softmax's earlier terms are to be multiplied by.
  __device__ __forceinline__ float RaiseLargest(const Stretch& logits) {
    const float earlier = largest_;
#pragma unroll
    for (const float logit : logits) largest_ = fmaxf(largest_, logit);
    largest_ = WarpLargest(largest_);
    return expf(earlier - largest_);
  }

  // The numerators of the softmax, and of the probabilities.
  __device__ __forceinline__ void FindScores(const Stretch& logits, Stretch& terms,
                                             Stretch& scores) const {
#pragma unroll
    for (int i = 0; i < kStretchPerLane; ++i) {
      scores[i] = terms[i] = expf(fmaxf(logits[i], -INFINITY) - largest_);
    }
    if (!normalizes_) return;
    if (stage_.router.score == Score::kSigmoid) {
#pragma unroll
      for (int i = 0; i < kStretchPerLane; ++i) scores[i] = SigmoidScore(logits[i]);
      return;
    }
#pragma unroll
    for (int i = 0; i < kStretchPerLane; ++i)
      scores[i] = PointScore(logits[i], Score::kSqrtSoftplus);
  }

  const LossFactors& stage_;
  bool normalizes_;
  int64_t first_logit_;
  int64_t first_count_;
  float largest_ = -FLT_MAX;
  float softmax_sum_;
  float score_sum_;
  float mean_count_;
  float log_sum_;
};

}  // namespace moed::internal
