// Threads take ranges of tokens and give each token's terms, which one thread then adds up. So the
// losses do not depend on the number of threads.
#include <algorithm>
#include <cmath>

#include "moed/kernels/core/cpu/parallel.h"
#include "moed/kernels/core/cpu/scratch.h"
#include "moed/kernels/core/cpu/targets.h"
#include "moed/kernels/route/loss_stages.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moed/kernels/route/losses_cpu.cc"
#include "hwy/foreach_target.h"
#include "moed/kernels/route/scores_cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {
namespace {

// What the losses take from one token. Lanes past the last expert have no probability.
class TokenTerms {
 public:
  // `slopes` is null without the balance loss.
  TokenTerms(const LossGate& gate, const float* slopes, bool with_z)
      : gate_(gate),
        all_slopes_(slopes),
        normalizes_(slopes != nullptr && gate.NormalizesScores()),
        with_softmax_(with_z || !normalizes_),
        given_(gate.experts),
        logits_(gate.experts),
        softmax_(gate.experts),
        scores_(gate.experts) {}

  void Read(int token) {
    const int experts = gate_.experts;
    Widen(gate_.logits.dtype, gate_.logits.data, int64_t{token} * gate_.columns, experts,
          given_.data());
    for (int i = 0; i < experts; i += kLanes) {
      hn::Store(EffectiveLogits(At(given_, i), gate_.router.soft_cap), kFloats, &logits_[i]);
    }
    hn::StoreU(Splat(-INFINITY), kFloats, &logits_[experts]);
    if (with_softmax_) {
      const SoftmaxDivisor divisor = Softmax(logits_.data(), experts, softmax_.data());
      log_sum_ = divisor.largest_logit + std::log(divisor.sum);
    }
    if (all_slopes_ == nullptr) return;
    slopes_ = all_slopes_ + gate_.SequenceOf(token) * gate_.SlopePitch();
    if (normalizes_) FindScores();
    CompensatedSum term;
    for (int i = 0; i < experts; i += kLanes) {
      term.Add(hn::Mul(Probabilities(i), hn::LoadU(kFloats, slopes_ + i)));
    }
    balance_term_ = hn::GetLane(term.Total());
  }

  float balance_term() const { return balance_term_; }
  float log_sum() const { return log_sum_; }

  // The gradient of by_balance * balance_term() + by_z * log_sum()^2 for the logits from `i` on.
  HWY_INLINE Floats Gradient(int i, float by_balance, float by_z) const {
    Floats gradient = Splat(0);
    if (all_slopes_ != nullptr) {
      const Floats excess = hn::Sub(hn::LoadU(kFloats, slopes_ + i), Splat(balance_term_));
      gradient = hn::Mul(hn::Mul(Probabilities(i), excess), Splat(by_balance));
      if (normalizes_) gradient = hn::Mul(gradient, LogSlopes(i));
    }
    if (with_softmax_) {
      gradient = hn::MulAdd(hn::Mul(At(softmax_, i), Splat(log_sum_)), Splat(2 * by_z), gradient);
    }
    const Floats given = At(given_, i);
    if (gate_.router.soft_cap > 0) {  // the slope of tanh y is 4 sigmoid(2 y) sigmoid(-2 y)
      const Floats twice = hn::Div(hn::Add(given, given), Splat(gate_.router.soft_cap));
      const Floats slope = hn::Mul(hn::Mul(Sigmoid(twice), Sigmoid(hn::Neg(twice))), Splat(4));
      gradient = hn::Mul(gradient, slope);
    }
    return hn::IfThenElseZero(hn::IsFinite(given), gradient);
  }

 private:
  static HWY_INLINE Floats At(const Scratch<float>& row, int i) {
    return hn::Load(kFloats, &row[i]);
  }

  void FindScores() {
    const int experts = gate_.experts;
    gate_.router.score == Score::kSigmoid
        ? ScoreEach<Sigmoid>(logits_.data(), experts, scores_.data())
        : ScoreEach<SqrtSoftplus>(logits_.data(), experts, scores_.data());
    CompensatedSum sum;
    for (int i = 0; i < experts; i += kLanes) sum.Add(At(scores_, i));
    inverse_sum_ = 1 / (hn::GetLane(sum.Total()) + kScoreSumEpsilon);
  }

  HWY_INLINE Floats Probabilities(int i) const {
    return normalizes_ ? hn::Mul(At(scores_, i), Splat(inverse_sum_)) : At(softmax_, i);
  }

  // Of the scores' logarithms, as LogSlope in route_gradient_math.h.
  HWY_INLINE Floats LogSlopes(int i) const {
    const Floats logits = At(logits_, i);
    if (gate_.router.score == Score::kSigmoid) return Sigmoid(hn::Neg(logits));
    const Floats slopes = hn::Div(Sigmoid(logits), hn::Mul(At(scores_, i), At(scores_, i)));
    return hn::Mul(hn::IfThenElse(hn::Lt(logits, Splat(-20)), Splat(1), slopes), Splat(0.5F));
  }

  const LossGate& gate_;
  const float* all_slopes_;
  bool normalizes_;
  bool with_softmax_;
  Scratch<float> given_;
  Scratch<float> logits_;  // after the soft cap
  Scratch<float> softmax_;
  Scratch<float> scores_;
  const float* slopes_ = nullptr;
  float inverse_sum_ = 0;
  float log_sum_ = 0;
  float balance_term_ = 0;
};

void FindLossTerms(const LossStage& stage, int begin, int end) {
  TokenTerms terms(stage, stage.slopes, stage.z_loss != nullptr);
  for (int token = begin; token < end; ++token) {
    const bool counts = !stage.IsPadding(token);
    if (counts) terms.Read(token);
    stage.balance_terms[token] = counts ? terms.balance_term() : 0;
    stage.log_sums[token] = counts ? terms.log_sum() : 0;
  }
}

void FindLossGradients(const LossGradientStage& stage, int begin, int end) {
  const float by_balance = stage.grad_balance_loss ? stage.grad_balance_loss[0] : 0;
  const float by_z = stage.grad_z_loss ? stage.grad_z_loss[0] * *stage.token_share : 0;
  TokenTerms terms(stage, stage.slopes, static_cast<bool>(stage.grad_z_loss));
  const Scratch<float> gradient(stage.experts);
  for (int token = begin; token < end; ++token) {
    float* row = stage.grad_logits + int64_t{token} * stage.columns;
    if (!stage.adds) std::fill_n(row, stage.columns, 0.0F);
    if (stage.IsPadding(token)) continue;
    terms.Read(token);
    for (int i = 0; i < stage.experts; i += kLanes) {
      hn::Store(terms.Gradient(i, by_balance, by_z), kFloats, &gradient[i]);
    }
    for (int i = 0, experts = stage.experts; i < experts; ++i) row[i] += gradient[i];
  }
}

}  // namespace
}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moed::internal {
namespace {

constexpr int64_t kLossColumnCost = 24;

double CountAt(const LossFactorStage& stage, int64_t at) {
  const double count =
      stage.whole_counts ? static_cast<double>(stage.whole_counts[at]) : stage.real_counts[at];
  if (count >= 0 && std::isfinite(count)) return count;
  Report(stage.status, Fault::kBadTotal, at);
  return 0;
}

}  // namespace

HWY_EXPORT(FindLossTerms);
HWY_EXPORT(FindLossGradients);

void RunOnCpu(const BalanceCountStage& stage, ThreadPool* /*threads*/) {
  std::fill_n(stage.counts, int64_t{stage.losses.sequences} * stage.experts, 0);
  for (int token = 0; token < stage.tokens; ++token) {
    int32_t* counts = stage.counts + stage.SequenceOf(token) * stage.experts;
    for (int k = 0; k < stage.router.top_k; ++k) {
      const int expert = stage.ids.Expert(token * stage.slots + k, stage.experts);
      if (expert >= 0) ++counts[expert];
    }
  }
}

void RunOnCpu(const LossFactorStage& stage, ThreadPool* /*threads*/) {
  int tokens = 0;
  for (int token = 0; token < stage.tokens; ++token) tokens += stage.IsPadding(token) ? 0 : 1;
  *stage.token_share = 1 / static_cast<float>(std::max(tokens, 1));
  if (stage.slopes == nullptr) return;
  const int64_t sequences = stage.losses.sequences;
  double total = 0;
  for (int64_t at = 0; at < sequences * stage.experts; ++at) total += CountAt(stage, at);
  const auto slots = static_cast<double>(sequences * stage.router.top_k);
  const double length =
      stage.whole_counts ? std::max(std::floor(total / slots), 1.0) : total / slots;
  const double factor = total == 0 ? 0 : stage.experts / (slots * length * length);
  std::fill_n(stage.slopes, sequences * stage.SlopePitch(), 0.0F);
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    for (int expert = 0; expert < stage.experts; ++expert) {
      stage.slopes[sequence * stage.SlopePitch() + expert] =
          static_cast<float>(CountAt(stage, sequence * stage.experts + expert) * factor);
    }
  }
}

void RunOnCpu(const LossStage& stage, ThreadPool* threads) {
  ParallelFor(threads, stage.tokens, stage.experts * kLossColumnCost, [&](int begin, int end) {
    HWY_DYNAMIC_DISPATCH(FindLossTerms)(stage, begin, end);
  });
  double balance = 0;
  double squares = 0;
  for (int token = 0; token < stage.tokens; ++token) {
    balance += stage.balance_terms[token];
    squares += double{stage.log_sums[token]} * stage.log_sums[token];
  }
  if (stage.balance_loss != nullptr) *stage.balance_loss = static_cast<float>(balance);
  if (stage.z_loss != nullptr) *stage.z_loss = static_cast<float>(squares * *stage.token_share);
}

void RunOnCpu(const LossGradientStage& stage, ThreadPool* threads) {
  ParallelFor(threads, stage.tokens, 2 * kLossColumnCost * stage.experts, [&](int begin, int end) {
    HWY_DYNAMIC_DISPATCH(FindLossGradients)(stage, begin, end);
  });
}

}  // namespace moed::internal
#endif
