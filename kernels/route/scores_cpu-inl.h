// One token's logits, as scores to weigh by and as keys to rank by.
#if defined(MOED_SCORES_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_SCORES_CPU_INL_H_
#undef MOED_SCORES_CPU_INL_H_
#else
#define MOED_SCORES_CPU_INL_H_
#endif

#include "moed/kernels/core/cpu/math-inl.h"
#include "moed/kernels/core/cpu/scratch.h"
#include "moed/kernels/route/choices_cpu.h"
#include "moed/kernels/route/route_stages.h"
#include "moed/kernels/route/score.h"
#include "moed/kernels/route/top_k_cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

HWY_INLINE Floats EffectiveLogits(Floats logits, float soft_cap) {
  if (HWY_UNLIKELY(soft_cap > 0)) return SoftCap(logits, Splat(soft_cap));
  return hn::IfThenElse(hn::Gt(logits, Splat(FLT_MAX)), Splat(FLT_MAX), logits);
}

// A softmax divides exp(logit - largest_logit) by `sum`.
struct SoftmaxDivisor {
  float largest_logit;
  float sum;
};

// These read and write whole vectors.
template <Floats (*kScore)(Floats)>
void ScoreEach(const float* logits, int count, float* scores) {
  for (int i = 0; i < count; i += kLanes) {
    hn::Store(kScore(hn::Load(kFloats, logits + i)), kFloats, scores + i);
  }
}

inline SoftmaxDivisor Softmax(const float* logits, int count, float* scores) {
  Floats largest = Splat(-FLT_MAX);
  for (int i = 0; i < count; i += kLanes) {
    const Floats logit = hn::Load(kFloats, logits + i);
    largest = hn::Max(largest, hn::IfThenElse(hn::IsNaN(logit), Splat(-FLT_MAX), logit));
  }
  largest = hn::MaxOfLanes(kFloats, largest);
  CompensatedSum sum;
  for (int i = 0; i < count; i += kLanes) {
    const Floats term = ExpOfNegative(hn::Sub(hn::Load(kFloats, logits + i), largest));
    hn::Store(term, kFloats, scores + i);
    sum.Add(term);
  }
  // The largest term is 1, unless all are 0.
  const Floats total = hn::Max(sum.Total(), Splat(1));
  const Floats inverse = hn::Div(Splat(1), total);
  for (int i = 0; i < count; i += kLanes) {
    hn::Store(hn::Mul(hn::Load(kFloats, scores + i), inverse), kFloats, scores + i);
  }
  return {hn::GetLane(largest), hn::GetLane(total)};
}

class TokenScores {
 public:
  explicit TokenScores(const SelectStage& stage)
      : stage_(stage),
        ranks_by_logit_(!stage.bias && stage.router.groups <= 1),
        scores_all_(!ranks_by_logit_ || NeedsWholeSoftmax(stage)),
        logits_(stage.columns),
        scores_(stage.columns),
        bias_(stage.experts),
        keys_(stage.experts) {
    if (ranks_by_logit_) return;
    std::fill_n(bias_.data(), RoundUp(stage.experts, kLanes), 0.0F);
    if (stage.bias) Widen(stage.bias.dtype, stage.bias.data, 0, stage.experts, bias_.data());
  }

  void Read(int64_t token) const {
    ReadLogits(token);
    if (scores_all_) ScoreLogits(logits_.data(), stage_.columns, scores_.data());
  }

  // A key for each of the E experts.
  const int32_t* Rank() const {
    const float* logits = logits_.data();
    const float* scores = ranks_by_logit_ ? nullptr : scores_.data();
    const float* bias = bias_.data();
    int32_t* keys = keys_.data();
    for (int i = 0, experts = stage_.experts; i < experts; i += kLanes) {
      Floats rank = hn::Load(kFloats, logits + i);
      if (scores != nullptr) {
        rank = KeepNaNs(rank, hn::Add(hn::Load(kFloats, scores + i), hn::Load(kFloats, bias + i)));
      }
      hn::Store(OrderedKeys(rank), kInts, keys + i);
    }
    return keys;
  }

  // Fills in the scores of the first `count` choices, up to a factor that renormalizing removes.
  void ScoreChoices(int count, TokenChoices& choices) const {
    if (stage_.router.score == Score::kSparseMixer) {
      for (int k = 0; k < count; ++k) {
        choices.weights[k] =
            MixerScore(logits_.data(), stage_.experts, choices.ids[k], stage_.router.jitter);
      }
    } else if (scores_all_) {
      for (int k = 0; k < count; ++k)
        choices.weights[k] = choices.ids[k] < 0 ? 0 : scores_[choices.ids[k]];
    } else {
      HWY_ALIGN float logits[kMaxTopK + kLanes];
      for (int k = 0; k < count; ++k)
        logits[k] = choices.ids[k] < 0 ? -INFINITY : logits_[choices.ids[k]];
      hn::StoreU(Splat(-INFINITY), kFloats, logits + count);
      ScoreLogits(logits, count, choices.weights.data());
    }
  }

 private:
  // Renormalizing cancels a softmax's denominator. Forced ids may all underflow, and must then be
  // 0.
  static bool NeedsWholeSoftmax(const SelectStage& stage) {
    const RouterOptions& router = stage.router;
    return router.score == Score::kSoftmax &&
           (!router.renormalize || router.norm_epsilon != 0 || stage.forced_ids);
  }

  // The lanes past `count` hold -inf, so that they add nothing to a softmax.
  void ScoreLogits(const float* logits, int count, float* scores) const {
    if (stage_.router.score == Score::kSoftmax) {
      Softmax(logits, count, scores);
    } else if (stage_.router.score == Score::kSigmoid) {
      ScoreEach<Sigmoid>(logits, count, scores);
    } else {
      ScoreEach<SqrtSoftplus>(logits, count, scores);
    }
  }

  void ReadLogits(int64_t token) const {
    MOED_FOR_FLOAT_TYPE(stage_.logits.dtype, ReadLogitsAs, token * stage_.columns);
  }

  template <DType kType>
  void ReadLogitsAs(int64_t first) const {
    const void* source = stage_.logits.data;
    const int columns = stage_.columns;
    const float soft_cap = stage_.router.soft_cap;
    float* logits = logits_.data();
    int i = 0;
    for (; i + kLanes <= columns; i += kLanes) {
      hn::Store(EffectiveLogits(LoadFloats<kType>(source, first + i), soft_cap), kFloats,
                logits + i);
    }
    if (i == columns) return;
    const bool can_overrun = first + i + kLanes <= int64_t{stage_.tokens} * columns;
    const Floats last = can_overrun ? LoadFloats<kType>(source, first + i)
                                    : LoadLastFloats<kType>(source, first + i, columns - i);
    hn::Store(hn::IfThenElse(hn::FirstN(kFloats, columns - i), EffectiveLogits(last, soft_cap),
                             Splat(-INFINITY)),
              kFloats, logits + i);
  }

  const SelectStage& stage_;
  bool ranks_by_logit_;
  bool scores_all_;  // or only the chosen experts
  Scratch<float> logits_;
  Scratch<float> scores_;
  Scratch<float> bias_;
  Scratch<int32_t> keys_;
};

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
