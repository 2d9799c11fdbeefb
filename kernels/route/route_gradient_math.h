// The gradient of one token's weights with respect to its logits, for both devices.
//
// A Team is the threads that share the token: Team::kSize of them, each with a lane(). All must
// call Sum(float) and Max(float), which give every lane the result, and Sync(), which orders their
// writes. The chain rule goes through each score's logarithm, which keeps tiny scores harmless.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "moed/kernels/route/route_stages.h"
#include "moed/kernels/route/score.h"

namespace moed::internal {
namespace route_gradient {

// One token's logits.
struct Logits {
  const Gate& gate;
  int64_t first;

  MOED_HOST_DEVICE float operator[](int column) const {
    return EffectiveLogit(gate.logits[first + column], gate.router.soft_cap);
  }

  MOED_HOST_DEVICE float Chain(int column, float gradient) const {
    return ThroughSoftCap(gradient, gate.logits[first + column], gate.router.soft_cap);
  }
};

template <class Team>
class Token {
 public:
  MOED_HOST_DEVICE Token(const RouteGradientStage& stage, int token, Team team)
      : stage_(stage),
        router_(stage.router),
        team_(team),
        logits_{stage, int64_t{token} * stage.columns},
        first_slot_(int64_t{token} * stage.slots),
        slots_(router_.shared_logits ? stage.slots : router_.top_k),
        gradients_(stage.grad_logits + logits_.first) {}

  MOED_HOST_DEVICE void Differentiate() {
    if (router_.score == Score::kSoftmax) FindSoftmax();
    if (router_.renormalize) FindNorm();
    StartColumns();
    if (router_.score == Score::kSparseMixer) SubtractWindows();
    team_.Sync();
    AddOwnTerms();
    team_.Sync();
    for (int column = team_.lane(); column < stage_.columns; column += Team::kSize) {
      gradients_[column] = logits_.Chain(column, gradients_[column]);
    }
  }

 private:
  // The column that a slot's weight comes from, or -1.
  MOED_HOST_DEVICE int ColumnOf(int slot) const {
    const int64_t id = stage_.ids[first_slot_ + slot];
    const int limit = slot < router_.top_k ? stage_.experts : stage_.columns;
    return id >= 0 && id < limit ? static_cast<int>(id) : -1;
  }

  MOED_HOST_DEVICE float ScoreOf(int column) const {
    if (column < 0) return 0;
    if (router_.score == Score::kSoftmax) {
      return SoftmaxTerm(logits_[column], largest_logit_) / softmax_sum_;
    }
    if (router_.score != Score::kSparseMixer) return PointScore(logits_[column], router_.score);
    return MixerScore(logits_, stage_.experts, column, router_.jitter);
  }

  MOED_HOST_DEVICE void FindSoftmax() {
    float largest = -FLT_MAX;
    for (int column = team_.lane(); column < stage_.columns; column += Team::kSize) {
      largest = fmaxf(largest, logits_[column]);
    }
    largest_logit_ = team_.Max(largest);
    float sum = 0;
    for (int column = team_.lane(); column < stage_.columns; column += Team::kSize) {
      sum += SoftmaxTerm(logits_[column], largest_logit_);
    }
    softmax_sum_ = fmaxf(team_.Sum(sum), 1);  // the largest term is 1, unless all are 0
  }

  MOED_HOST_DEVICE float Power(float base, float exponent) const {
    return router_.norm_order == 1 ? base : powf(base, exponent);
  }

  MOED_HOST_DEVICE void FindNorm() {
    float largest = 0;
    for (int slot = team_.lane(); slot < slots_; slot += Team::kSize) {
      largest = fmaxf(largest, ScoreOf(ColumnOf(slot)));
    }
    largest_score_ = team_.Max(largest);
    if (largest_score_ == 0) return;
    float powers = 0;
    for (int slot = team_.lane(); slot < slots_; slot += Team::kSize) {
      powers += Power(ScoreOf(ColumnOf(slot)) / largest_score_, router_.norm_order);
    }
    powers = team_.Sum(powers);
    const float norm = largest_score_ * Power(powers, 1 / router_.norm_order);
    divisor_ = norm + router_.norm_epsilon;
    float direct = 0;
    for (int slot = team_.lane(); slot < slots_; slot += Team::kSize) {
      const int column = ColumnOf(slot);
      direct += DirectTerm(slot, column, ScoreOf(column));
    }
    through_norm_ = team_.Sum(direct) * (norm / divisor_) / powers;
  }

  // A slot's weight times that weight's gradient.
  MOED_HOST_DEVICE float DirectTerm(int slot, int column, float score) const {
    if (score == 0) return 0;
    const float expert_scale = stage_.expert_scales ? stage_.expert_scales[column] : 1;
    return score / divisor_ * expert_scale * router_.scale *
           stage_.grad_weights[first_slot_ + slot];
  }

  // The gradient for the logarithm of a slot's score.
  MOED_HOST_DEVICE float LogGradient(int slot, int column, float score) const {
    const float direct = DirectTerm(slot, column, score);
    if (!router_.renormalize || score == 0) return direct;
    return direct - through_norm_ * Power(score / largest_score_, router_.norm_order);
  }

  // Every column starts with what reaches it through a softmax's denominator.
  MOED_HOST_DEVICE void StartColumns() {
    float total = 0;
    if (router_.score == Score::kSoftmax) {
      for (int slot = team_.lane(); slot < slots_; slot += Team::kSize) {
        const int column = ColumnOf(slot);
        total += LogGradient(slot, column, ScoreOf(column));
      }
      total = team_.Sum(total);
    }
    for (int column = team_.lane(); column < stage_.columns; column += Team::kSize) {
      gradients_[column] = total == 0 ? 0 : -total * ScoreOf(column);
    }
  }

  // The sparse mixer has a denominator for each slot.
  MOED_HOST_DEVICE void SubtractWindows() {
    for (int slot = 0; slot < slots_; ++slot) {
      const int chosen = ColumnOf(slot);
      const float score = ScoreOf(chosen);
      if (score == 0) continue;
      const float chosen_logit = logits_[chosen];
      const float share = LogGradient(slot, chosen, score) * score;
      for (int column = team_.lane(); column < stage_.columns; column += Team::kSize) {
        const float logit = logits_[column];
        if (!InMixerWindow(logit, column, chosen_logit, chosen, router_.jitter)) continue;
        gradients_[column] -= share * SoftmaxTerm(logit, chosen_logit);
      }
    }
  }

  MOED_HOST_DEVICE bool IsRepeat(int slot, int column) const {
    for (int earlier = 0; earlier < slot; ++earlier) {
      if (ColumnOf(earlier) == column) return true;
    }
    return false;
  }

  // The first slot that names a column adds for all that do, so that no two lanes share a column.
  MOED_HOST_DEVICE void AddOwnTerms() {
    const bool pointwise =
        router_.score == Score::kSigmoid || router_.score == Score::kSqrtSoftplus;
    for (int slot = team_.lane(); slot < slots_; slot += Team::kSize) {
      const int column = ColumnOf(slot);
      const float score = ScoreOf(column);
      if (score == 0 || IsRepeat(slot, column)) continue;
      float sum = 0;
      for (int other = slot; other < slots_; ++other) {
        if (ColumnOf(other) == column) sum += LogGradient(other, column, score);
      }
      gradients_[column] += pointwise ? sum * LogSlope(logits_[column], router_.score) : sum;
    }
  }

  const RouteGradientStage& stage_;
  const RouterOptions& router_;
  Team team_;
  Logits logits_;
  int64_t first_slot_;
  int slots_;  // those whose weights depend on logits
  float* gradients_;

  float largest_logit_ = 0;
  float softmax_sum_ = 1;
  float largest_score_ = 0;
  float divisor_ = 1;
  float through_norm_ = 0;  // what the largest score's logarithm loses by raising the norm
};

}  // namespace route_gradient

template <class Team>
MOED_HOST_DEVICE void TokenGradient(const RouteGradientStage& stage, int token, Team team) {
  route_gradient::Token<Team>(stage, token, team).Differentiate();
}

}  // namespace moed::internal
