// Threads take ranges of tokens and give each token's terms, which one thread then adds up. So the
// losses do not depend on the number of threads.
#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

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
  // `slopes` [B, E] are the balance loss's derivatives by the probabilities, followed by zeros so
  // that they can be read in whole vectors. They are empty without that loss.
  TokenTerms(const LossGate& gate, std::span<const float> slopes, bool with_z)
      : gate_(gate),
        all_slopes_(slopes),
        normalizes_(!slopes.empty() && gate.NormalizesScores()),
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
    if (all_slopes_.empty()) return;
    slopes_ = all_slopes_.data() + gate_.SequenceOf(token) * experts;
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
    if (!all_slopes_.empty()) {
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

  // Of the scores' logarithms, as LogSlope in score.h.
  HWY_INLINE Floats LogSlopes(int i) const {
    const Floats logits = At(logits_, i);
    if (gate_.router.score == Score::kSigmoid) return Sigmoid(hn::Neg(logits));
    const Floats slopes = hn::Div(Sigmoid(logits), hn::Mul(At(scores_, i), At(scores_, i)));
    return hn::Mul(hn::IfThenElse(hn::Lt(logits, Splat(-20)), Splat(1), slopes), Splat(0.5F));
  }

  const LossGate& gate_;
  std::span<const float> all_slopes_;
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

void FindLossTerms(const LossStage& stage, std::span<const float> slopes, int begin, int end) {
  TokenTerms terms(stage, slopes, stage.z_loss != nullptr);
  for (int token = begin; token < end; ++token) {
    const bool counts = !stage.padding.Has(token);
    if (counts) terms.Read(token);
    stage.balance_terms[token] = counts ? terms.balance_term() : 0;
    stage.log_sums[token] = counts ? terms.log_sum() : 0;
  }
}

void FindLossGradients(const LossGradientStage& stage, std::span<const float> slopes,
                       float token_share, int begin, int end) {
  const float by_balance = stage.grad_balance_loss ? stage.grad_balance_loss[0] : 0;
  const float by_z = stage.grad_z_loss ? stage.grad_z_loss[0] * token_share : 0;
  TokenTerms terms(stage, slopes, static_cast<bool>(stage.grad_z_loss));
  const Scratch<float> gradient(stage.experts);
  for (int token = begin; token < end; ++token) {
    float* row = stage.grad_logits + int64_t{token} * stage.columns;
    if (!stage.adds) std::fill_n(row, stage.columns, 0.0F);
    if (stage.padding.Has(token)) continue;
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

// See TokenTerms. They are empty without counts.
std::vector<float> SlopesOf(const LossFactors& factors) {
  constexpr int kMostLanes = 16;
  if (!factors.HasCounts()) return {};
  double total = 0;
  for (int64_t at = 0; at < factors.NumCounts(); ++at) total += factors.Count(at);
  const double factor = factors.BalanceFactor(total);
  std::vector<float> slopes(factors.NumCounts() + kMostLanes);
  for (int64_t at = 0; at < factors.NumCounts(); ++at) {
    slopes[at] = static_cast<float>(factors.Count(at) * factor);
  }
  return slopes;
}

double TokenShareOf(const LossGate& gate) {
  int tokens = 0;
  for (int token = 0; token < gate.tokens; ++token) tokens += gate.padding.Has(token) ? 0 : 1;
  return TokenShare(tokens);
}

}  // namespace

HWY_EXPORT(FindLossTerms);
HWY_EXPORT(FindLossGradients);

void RunOnCpu(const BalanceCountStage& stage, ThreadPool* /*threads*/) {
  std::fill_n(stage.counts, int64_t{stage.losses.sequences} * stage.experts, 0);
  for (int token = 0; token < stage.tokens; ++token) {
    int32_t* counts = stage.counts + stage.SequenceOf(token) * stage.experts;
    for (int k = 0; k < stage.router.top_k; ++k) {
      const int64_t expert = stage.ids[int64_t{token} * stage.slots + k];
      if (expert >= 0 && expert < stage.experts) ++counts[expert];
    }
  }
}

void RunOnCpu(const LossStage& stage, ThreadPool* threads) {
  const std::vector<float> slopes = SlopesOf(stage);
  ParallelFor(threads, stage.tokens, stage.experts * kLossColumnCost, [&](int begin, int end) {
    HWY_DYNAMIC_DISPATCH(FindLossTerms)(stage, slopes, begin, end);
  });
  double balance = 0;
  double squares = 0;
  for (int token = 0; token < stage.tokens; ++token) {
    balance += stage.balance_terms[token];
    squares += double{stage.log_sums[token]} * stage.log_sums[token];
  }
  if (stage.balance_loss != nullptr) *stage.balance_loss = static_cast<float>(balance);
  if (stage.z_loss != nullptr) *stage.z_loss = static_cast<float>(squares * TokenShareOf(stage));
}

void RunOnCpu(const LossGradientStage& stage, ThreadPool* threads) {
  const std::vector<float> slopes = SlopesOf(stage);
  const auto token_share = static_cast<float>(TokenShareOf(stage));
  ParallelFor(threads, stage.tokens, 2 * kLossColumnCost * stage.experts, [&](int begin, int end) {
    HWY_DYNAMIC_DISPATCH(FindLossGradients)(stage, slopes, token_share, begin, end);
  });
}

}  // namespace moed::internal
#endif
